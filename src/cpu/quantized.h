// Decodes the rows of a quantized cache, and rotates their groups.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/butterfly.h"
#include "core/quantized.h"
#include "cpu/memory.h"

namespace treadle::cpu::inline TREADLE_ISA {

inline constexpr int vectors_per_group = cache_group / lanes;

// One byte for each lane.
using Bytes = int8_t __attribute__((vector_size(lanes)));

TREADLE_INLINE Ints sign_extend(Bytes bytes) {
#if defined(TREADLE_ISA_AVX512)
  return std::bit_cast<Ints>(_mm512_cvtepi8_epi32(std::bit_cast<__m128i>(bytes)));
#elif defined(TREADLE_ISA_AVX2)
  return std::bit_cast<Ints>(
      _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(std::bit_cast<int64_t>(bytes))));
#else
  return __builtin_convertvector(bytes, Ints);
#endif
}

TREADLE_INLINE Halves sign_extend_to_halves(Bytes bytes) {
#if defined(TREADLE_ISA_AVX512)
  return std::bit_cast<Halves>(_mm256_cvtepi8_epi16(std::bit_cast<__m128i>(bytes)));
#elif defined(TREADLE_ISA_AVX2)
  return std::bit_cast<Halves>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(std::bit_cast<int64_t>(bytes))));
#else
  return __builtin_convertvector(bytes, Halves);
#endif
}

// Calls `body(format)` with a quantized format as a compile-time constant.
template <class Body>
TREADLE_INLINE void with_format(CacheFormat format, const Body& body) {
  using enum CacheFormat;
  if (format == int8) return body(std::integral_constant<CacheFormat, int8>{});
  if (format == int4) return body(std::integral_constant<CacheFormat, int4>{});
  body(std::integral_constant<CacheFormat, fp8>{});
}

// In a dense row, of an even channel.
constexpr int64_t bytes_before(CacheFormat format, int64_t channel) {
  return format == CacheFormat::int4 ? channel >> 1 : channel;
}

// What `decode` needs a scale multiplied by: an FP8 code in a float16's bits is this much too
// small.
constexpr float code_unit(CacheFormat format) { return format == CacheFormat::fp8 ? 256 : 1; }

// `lanes` channels, from the dense bytes that hold them and their scale times `code_unit`.
template <CacheFormat format>
TREADLE_INLINE Vec decode(const uint8_t* source, float scale) {
  if constexpr (format == CacheFormat::int4) {
    // Each lane takes the word that holds its nibble.
    const auto word_at = [source](int offset) TREADLE_INLINE_LAMBDA {
      uint32_t word = 0;
      std::memcpy(&word, source + offset, std::min(lanes / 2, 4));
      return Bits{} + word;
    };
    const Bits word = lanes <= 8 ? word_at(0) : lane_indices() < 8 ? word_at(0) : word_at(4);
    const Bits nibbles = word >> std::bit_cast<Bits>(lane_indices() % 8 * 4);
#if defined(TREADLE_ISA_AVX512)
    const Vec codes = __builtin_convertvector(lane_indices() - 8, Vec);
    return _mm512_permutexvar_ps(std::bit_cast<__m512i>(nibbles), codes) * scale;
#else
    return __builtin_convertvector(std::bit_cast<Ints>(nibbles & 15) - 8, Vec) * scale;
#endif
  } else {
    Bytes bytes;
    std::memcpy(&bytes, source, sizeof bytes);
    if constexpr (format == CacheFormat::int8) {
      return __builtin_convertvector(sign_extend(bytes), Vec) * scale;
    } else {
      // The one magnitude that carries into the exponent's top bit is NaN, and with that bit set it
      // is a float16 NaN too.
      const Halves half = sign_extend_to_halves(bytes) << 7 & 0xbf80;
      return widen<Float16>(half | ((half + 0x80) & 0x4000)) * scale;
    }
  }
}

template <int distance = 1>
TREADLE_INLINE void butterflies_of_group(std::array<Vec, vectors_per_group>& group) {
  if constexpr (distance < lanes) {
    for (Vec& v : group) v = swap_lanes<distance>(v) + ((lane_indices() & distance) != 0 ? -v : v);
  } else {
    butterflies<distance / lanes>(group);
  }
  if constexpr (2 * distance < cache_group) butterflies_of_group<2 * distance>(group);
}

// Replaces each group x of `channels` floats with H x / sqrt(32), which is its own inverse.
inline void rotate_groups(float* floats, int channels) {
  for (float* const end = floats + channels; floats != end; floats += cache_group) {
    std::array<Vec, vectors_per_group> group;
    for (int64_t v = 0; v < vectors_per_group; ++v) {
      group[v] = load(floats + v * lanes) * rotation_norm;
    }
    butterflies_of_group(group);
    for (int64_t v = 0; v < vectors_per_group; ++v) store(floats + v * lanes, group[v]);
  }
}

}  // namespace treadle::cpu::inline TREADLE_ISA
