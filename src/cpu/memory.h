// Moves vectors to and from memory of any element type and alignment, converting on the way.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "cpu/vector.h"

namespace treadle::cpu::inline TREADLE_ISA {

// One 16-bit element for each lane.
using Halves = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));

// How `lanes` elements lie in memory.
template <class Element>
using Stored = std::conditional_t<std::is_same_v<Element, float>, Vec, Halves>;

TREADLE_INLINE Bits zero_extend(Halves halves) {
#if defined(TREADLE_ISA_AVX512)
  return std::bit_cast<Bits>(_mm512_cvtepu16_epi32(std::bit_cast<__m256i>(halves)));
#elif defined(TREADLE_ISA_AVX2)
  return std::bit_cast<Bits>(_mm256_cvtepu16_epi32(std::bit_cast<__m128i>(halves)));
#elif defined(TREADLE_ISA_NEON)
  return vmovl_u16(halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

// For lanes that fit 16 bits.
TREADLE_INLINE Halves truncate(Bits bits) {
#if defined(TREADLE_ISA_AVX512)
  return std::bit_cast<Halves>(_mm512_cvtepi32_epi16(std::bit_cast<__m512i>(bits)));
#elif defined(TREADLE_ISA_AVX2)
  const auto both = std::bit_cast<__m256i>(bits);
  return std::bit_cast<Halves>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(bits, Halves);
#endif
}

template <class Element>
TREADLE_INLINE Vec widen(Stored<Element> stored) {
  if constexpr (std::is_same_v<Element, float>) {
    return stored;
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return std::bit_cast<Vec>(zero_extend(stored) << 16);
  } else {
#if defined(TREADLE_ISA_AVX512)
    return _mm512_cvtph_ps(std::bit_cast<__m256i>(stored));
#elif defined(TREADLE_ISA_AVX2)
    return _mm256_cvtph_ps(std::bit_cast<__m128i>(stored));
#elif defined(TREADLE_ISA_NEON)
    return vcvt_f32_f16(vreinterpret_f16_u16(stored));
#else
    return portable::from_float16<Vec>(zero_extend(stored));
#endif
  }
}

// Rounds to nearest, ties to even.
template <class Element>
TREADLE_INLINE Stored<Element> narrow(Vec v) {
  if constexpr (std::is_same_v<Element, float>) {
    return v;
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return truncate(portable::to_bfloat16<Bits>(v));
  } else {
#if defined(TREADLE_ISA_AVX512)
    return std::bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TREADLE_ISA_AVX2)
    return std::bit_cast<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TREADLE_ISA_NEON)
    return vreinterpret_u16_f16(vcvt_f16_f32(v));
#else
    return truncate(portable::to_float16<Bits>(v));
#endif
  }
}

template <class Element>
TREADLE_INLINE Vec load(const Element* source) {
  Stored<Element> stored;
  std::memcpy(&stored, source, sizeof(stored));
  return widen<Element>(stored);
}

template <class Element>
TREADLE_INLINE void store(Element* destination, Vec v) {
  const Stored<Element> stored = narrow<Element>(v);
  std::memcpy(static_cast<void*>(destination), &stored, sizeof(stored));
}

// 2 * `lanes` elements as their even and their odd ones. That is how words hold them, so it takes
// half the work of `load` and `store`, for callers to whom the order does not matter.
TREADLE_INLINE std::array<Vec, 2> load_unzipped(const BFloat16* source) {
  static_assert(std::endian::native == std::endian::little);
  Bits words;
  std::memcpy(&words, source, sizeof(words));
  return {std::bit_cast<Vec>(words << 16), std::bit_cast<Vec>(words & 0xffff0000U)};
}

// Rounds to nearest, ties to even. Any NaN must be quiet, as the results of arithmetic are.
TREADLE_INLINE void store_zipped(BFloat16* destination, Vec even, Vec odd) {
  using Pairs = uint16_t __attribute__((vector_size(sizeof(Vec))));
  const auto low = std::bit_cast<Bits>(even);
  const auto high = std::bit_cast<Bits>(odd);
  const auto kept = std::bit_cast<Pairs>(low >> 16 | (high & 0xffff0000U));
  const auto dropped = std::bit_cast<Pairs>((low & 0xffffU) | high << 16);
  // The last NaN has no successor.
  const auto rounds_up = ((dropped | (kept & 1)) > 0x8000) & ((kept | 0x8000) != 0xffff);
  const Pairs rounded = rounds_up ? kept + 1 : kept;
  std::memcpy(static_cast<void*>(destination), &rounded, sizeof(rounded));
}

// The functions below touch only `count` elements, from 0 to `lanes`. Loads zero the other lanes.

template <class Element>
inline Vec load_strided(const Element* source, int64_t stride, int count = lanes) {
  Element elements[lanes] = {};
  for (int lane = 0; lane < count; ++lane) elements[lane] = source[lane * stride];
  return load(elements);
}

template <class Element>
inline void store_strided(Element* destination, int64_t stride, Vec v, int count = lanes) {
  Element elements[lanes];
  store(elements, v);
  for (int lane = 0; lane < count; ++lane) destination[lane * stride] = elements[lane];
}

template <class Element>
TREADLE_INLINE Vec load_first(const Element* source, int count) {
#if defined(TREADLE_ISA_AVX512)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (std::is_same_v<Element, float>) {
    return _mm512_maskz_loadu_ps(mask, source);
  } else {
    return widen<Element>(std::bit_cast<Halves>(_mm256_maskz_loadu_epi16(mask, source)));
  }
#else
  return count == lanes ? load(source) : load_strided(source, 1, count);
#endif
}

template <class Element>
TREADLE_INLINE void store_first(Element* destination, Vec v, int count) {
#if defined(TREADLE_ISA_AVX512)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (std::is_same_v<Element, float>) {
    _mm512_mask_storeu_ps(destination, mask, v);
  } else {
    _mm256_mask_storeu_epi16(destination, mask, std::bit_cast<__m256i>(narrow<Element>(v)));
  }
#else
  count == lanes ? store(destination, v) : store_strided(destination, 1, v, count);
#endif
}

}  // namespace treadle::cpu::inline TREADLE_ISA
