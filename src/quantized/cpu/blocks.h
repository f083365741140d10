// Decodes GGUF blocks into vectors. Any decoder of gguf.h works as it is; the specialisations
// here only make some of them faster.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "cpu/quantized.h"
#include "quantized/gguf.h"

namespace treadle::quantized::inline TREADLE_ISA {

using cpu::lanes;
using cpu::Vec;

// What a decoder's `code` reads through, to give a weight in each lane.
struct VectorBytes {
  const uint8_t* data;

  TREADLE_INLINE cpu::Ints signed_byte(int at) const { return cpu::sign_extend(load(at)); }

  TREADLE_INLINE cpu::Ints byte(int at) const {
#if defined(TREADLE_ISA_AVX512)
    return std::bit_cast<cpu::Ints>(_mm512_cvtepu8_epi32(std::bit_cast<__m128i>(load(at))));
#elif defined(TREADLE_ISA_AVX2)
    return std::bit_cast<cpu::Ints>(
        _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(std::bit_cast<int64_t>(load(at)))));
#else
    return signed_byte(at) & 255;
#endif
  }

  TREADLE_INLINE cpu::Ints bit(int at, int index) const {
    int32_t word = 0;
    std::memcpy(&word, data + at + index / 32 * sizeof word, sizeof word);
    const cpu::Ints own_bit = (cpu::Ints{} + 1) << (cpu::lane_indices() + index % 32);
    return (word & own_bit) != 0 ? cpu::Ints{} + 1 : cpu::Ints{};
  }

 private:
  TREADLE_INLINE cpu::Bytes load(int at) const {
    cpu::Bytes bytes;
    std::memcpy(&bytes, data + at, sizeof bytes);
    return bytes;
  }
};

// A vector of bytes. It is shifted in pairs, since x86 has no shift of bytes and GCC would add.
struct Run {
  static constexpr size_t size = std::min<size_t>(sizeof(Vec), 32);
  using Singles = uint8_t __attribute__((vector_size(size)));
  using Pairs = uint16_t __attribute__((vector_size(size)));

  Singles bytes;

  TREADLE_INLINE Run operator&(uint8_t mask) const { return {bytes & mask}; }
  TREADLE_INLINE Run operator|(Run other) const { return {bytes | other.bytes}; }
  TREADLE_INLINE Run operator-(uint8_t number) const { return {bytes - number}; }
  TREADLE_INLINE Run operator>>(int bits) const {
    return Run{std::bit_cast<Singles>(std::bit_cast<Pairs>(bytes) >> bits)} & 0xff >> bits;
  }
  TREADLE_INLINE Run operator<<(int bits) const {
    return Run{std::bit_cast<Singles>(std::bit_cast<Pairs>(bytes) << bits)} & (0xff << bits & 0xff);
  }
};

// What `code` reads through to give a weight in each byte.
struct RunBytes {
  const uint8_t* data;

  TREADLE_INLINE Run byte(int at) const {
    Run run{};
    std::memcpy(&run.bytes, data + at, sizeof run);
    return run;
  }
};

// A load can pick out part of an array and spread it over a vector. From registers, where the
// compiler would keep the array, that takes the shuffle unit, which decoding needs.
template <class Array>
TREADLE_INLINE void keep_in_memory(Array& array) {
  asm("" : "+m"(array));
}

TREADLE_INLINE Vec to_floats(cpu::Ints integers) { return __builtin_convertvector(integers, Vec); }

TREADLE_INLINE Vec splat_float16(const uint8_t* source) {
  uint16_t bits = 0;
  std::memcpy(&bits, source, sizeof bits);
  return cpu::widen<cpu::Float16>(cpu::Halves{} + bits);
}

// ---- Scales ------------------------------------------------------------------------------------

// A block's `Scale` for weight e, in every lane. The offset is the minimum, negated.
template <class Block>
class Scales {
 public:
  TREADLE_INLINE explicit Scales(const uint8_t* block) : block_{block} {}
  TREADLE_INLINE Vec factor(int e) const { return cpu::splat(Block::scale(block_, e).factor); }
  TREADLE_INLINE Vec offset(int e) const { return cpu::splat(-Block::scale(block_, e).minimum); }

 private:
  gguf::ScalarBytes block_;
};

template <class Block, class... Blocks>
concept OneOf = (std::is_same_v<Block, Blocks> || ...);

template <OneOf<gguf::Q8_0, gguf::Q4_0, gguf::Q5_0> Block>
class Scales<Block> {
 public:
  TREADLE_INLINE explicit Scales(const uint8_t* block) : factor_(splat_float16(block)) {}
  TREADLE_INLINE Vec factor(int /*e*/) const { return factor_; }

 private:
  Vec factor_;
};

// Sixteen small integers, each times a number.
class Multiples {
 public:
  template <class UnitOf>
  TREADLE_INLINE Multiples(const uint8_t* integers, const UnitOf& unit_of) {
    for (int at = 0; at < count; at += lanes) {
      cpu::store(values_ + at, to_floats(VectorBytes{integers}.signed_byte(at)) * unit_of(at));
    }
    keep_in_memory(values_);
  }
  TREADLE_INLINE Vec operator[](int index) const { return cpu::splat(values_[index]); }

 private:
  static constexpr int count = 16;
  alignas(Vec) float values_[count];
};

template <OneOf<gguf::Q4_K, gguf::Q5_K> Block>
class Scales<Block> {
 public:
  TREADLE_INLINE explicit Scales(const uint8_t* block)
      : multiples_(unpack(block).data(), [block](int at) TREADLE_INLINE_LAMBDA {
          return cpu::lane_indices() + at < groups ? splat_float16(block)
                                                   : -splat_float16(block + 2);
        }) {}
  TREADLE_INLINE Vec factor(int e) const { return multiples_[e / Block::group]; }
  TREADLE_INLINE Vec offset(int e) const { return multiples_[groups + e / Block::group]; }

 private:
  static constexpr int groups = Block::weights / Block::group;

  // `six_bit_scale`'s integers, four to a word: the factors, then the minimums.
  TREADLE_INLINE static std::array<uint8_t, 16> unpack(const uint8_t* block) {
    using Words = uint32_t __attribute__((vector_size(16)));
    Words words;
    std::memcpy(&words, block, sizeof words);
    const Words own{words[1], words[1], words[2], words[2]};
    const Words low = Words{words[1], words[3], words[2], words[3]} >> Words{0, 0, 0, 4};
    return std::bit_cast<std::array<uint8_t, 16>>(
        (low & Words{0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f}) |
        (own >> 2 & Words{0, 0x30303030, 0, 0x30303030}));
  }

  Multiples multiples_;
};

template <>
class Scales<gguf::Q6_K> {
 public:
  TREADLE_INLINE explicit Scales(const uint8_t* block)
      : multiples_(block + 192,
                   [block](int) TREADLE_INLINE_LAMBDA { return splat_float16(block + 208); }) {}
  TREADLE_INLINE Vec factor(int e) const { return multiples_[e / gguf::Q6_K::group]; }

 private:
  Multiples multiples_;
};

// ---- Weights -----------------------------------------------------------------------------------

template <class Block>
TREADLE_INLINE Vec scaled(Vec codes, const Scales<Block>& scales, int e) {
  if constexpr (Block::has_minimum) {
    return cpu::fma(codes, scales.factor(e), scales.offset(e));
  } else {
    return codes * scales.factor(e);
  }
}

// One block, made ready to give weights e, e + 1 and so on.
template <class Block>
class Unpacked {
 public:
  TREADLE_INLINE explicit Unpacked(const uint8_t* block) : block_{block}, scales_(block) {}
  TREADLE_INLINE Vec operator[](int e) const {
    return scaled(to_floats(Block::code(block_, e)), scales_, e);
  }

 private:
  VectorBytes block_;
  Scales<Block> scales_;
};

// These types' runs are 32 long, and their codes are put together while they are still bytes.
template <OneOf<gguf::Q4_K, gguf::Q5_K, gguf::Q6_K> Block>
class Unpacked<Block> {
 public:
  TREADLE_INLINE explicit Unpacked(const uint8_t* block) : scales_(block) {
    cpu::unroll<Block::weights / sizeof(Run)>([&](auto index) TREADLE_INLINE_LAMBDA {
      const Run codes = Block::code(RunBytes{block}, index * sizeof(Run));
      std::memcpy(codes_ + index * sizeof(Run), &codes.bytes, sizeof codes);
    });
    keep_in_memory(codes_);
  }
  TREADLE_INLINE Vec operator[](int e) const {
    return scaled(to_floats(VectorBytes{codes_}.signed_byte(e)), scales_, e);
  }

 private:
  Scales<Block> scales_;
  alignas(Run) uint8_t codes_[Block::weights];
};

#if defined(TREADLE_ISA_AVX512)

// What 16 nibbles stand for fills one vector, and a permutation reads only an index's low nibble.
TREADLE_INLINE Vec look_up(Vec meanings, cpu::Ints nibbles) {
  return _mm512_permutexvar_ps(std::bit_cast<__m512i>(nibbles), meanings);
}

template <class Block>
class LookedUp {
 public:
  TREADLE_INLINE explicit LookedUp(const uint8_t* block) : block_{block}, scales_(block) {}

  TREADLE_INLINE Vec operator[](int e) const {
    const Vec codes = to_floats(cpu::lane_indices());
    if constexpr (Block::type == gguf::Type::q4_k) {
      return look_up(scaled(codes, scales_, e),
                     block_.byte(16 + e / 64 * 32 + e % 32) >> e / 32 % 2 * 4);
    } else if constexpr (Block::type == gguf::Type::q4_0) {
      return look_up(scaled(codes - 8, scales_, e), block_.byte(2) >> e / 16 * 4);
    } else {
      __mmask16 is_high = 0;  // the fifth bits are a mask as they lie
      std::memcpy(&is_high, block_.data + 2 + e / 8, sizeof is_high);
      const Vec low = look_up(codes - 16, block_.byte(6) >> e / 16 * 4);
      return scaled(_mm512_mask_add_ps(low, is_high, low, cpu::splat(16)), scales_, e);
    }
  }

 private:
  VectorBytes block_;
  Scales<Block> scales_;
};

template <class Block>
using Weights = std::conditional_t<OneOf<Block, gguf::Q4_0, gguf::Q5_0, gguf::Q4_K>,
                                   LookedUp<Block>, Unpacked<Block>>;

#else

template <class Block>
using Weights = Unpacked<Block>;

#endif

// Calls `body(e)` for each vector of a block, such that the decoder's shifts are constants.
template <class Block, class Body>
TREADLE_INLINE void for_each_vector(const Body& body) {
  constexpr int run = 16;
  cpu::unroll<Block::weights / run>([&](auto index) TREADLE_INLINE_LAMBDA {
    for (int at = 0; at < run; at += lanes) body(index * run + at);
  });
}

}  // namespace treadle::quantized::inline TREADLE_ISA
