// How a lane reads a span, which is 256 weights of one line, for the tensor cores.
//
// A span is 16 steps of 16 weights, and the lane at `place` of a quad takes weights 4 place to
// 4 place + 3 of each. Codes are not converted: an integer below 1,024, read as a float16, is that
// many times 2^-24. Scales and offsets are applied to float32 sums, so no weight is ever rounded:
//
//   weight = factor() * scale(step) * (code / gain(step) - zero) - offset_factor() * offset
//
// `offsets()` holds, as float16 numbers, the offsets of runs 2 place and 2 place + 1 of 32 weights.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "quantized/gguf.h"

namespace treadle::quantized::spans {

inline constexpr int span_depth = 256;
inline constexpr int step_depth = 16;
inline constexpr int span_steps = span_depth / step_depth;
inline constexpr int lane_depth = 4;
inline constexpr int run_steps = 2;             // that share an offset
inline constexpr float codes_in_one = 0x1p24F;  // as float16 numbers

// A lane's codes of one step, in 16 bits each.
struct Codes {
  uint32_t even;  // its weights 0 and 2
  uint32_t odd;   // 1 and 3
};

// Keeps the bits `mask` of each of a word's bytes.
TREADLE_HOST_DEVICE constexpr Codes codes_in(uint32_t bytes, uint32_t mask) {
  return {bytes & mask * 0x00010001, bytes >> 8 & mask * 0x00010001};
}

TREADLE_HOST_DEVICE Codes codes_in(uint32_t bytes) {
#ifdef __CUDA_ARCH__
  return {bytes & 0x00ff00ff, __byte_perm(bytes, 0, 0x4341)};
#else
  return codes_in(bytes, 0xff);
#endif
}

// The first two of a word's bytes or the last two, in 16 bits each.
TREADLE_HOST_DEVICE uint32_t pair_in(uint32_t bytes, int half) {
#ifdef __CUDA_ARCH__
  return __byte_perm(bytes, 0, 0x4140 + half * 0x0202);
#else
  const uint32_t two = bytes >> 16 * half;
  return (two & 0xff) | (two & 0xff00) << 8;
#endif
}

// Moves the `count` bits at `from` of each byte to `to`, and clears the others.
TREADLE_HOST_DEVICE constexpr uint32_t field(uint32_t bytes, int from, int count, int to = 0) {
  const uint32_t moved = from >= to ? bytes >> (from - to) : bytes << (to - from);
  return moved & ((1U << count) - 1) * 0x01010101 << to;
}

// The low or the high half of a word.
TREADLE_HOST_DEVICE float from_float16(uint32_t word, int half = 0) {
#ifdef __CUDA_ARCH__
  const auto pair = reinterpret_cast<const __half2&>(word);
  return half == 0 ? __low2float(pair) : __high2float(pair);
#else
  const auto bits = static_cast<uint16_t>(word >> 16 * half);
  return read_float(&bits, DType::float16, 0);
#endif
}

// What all readers share. A span starts on a multiple of `alignment_` bytes.
template <class Block_, int alignment_>
class Span {
 public:
  using Block = Block_;
  static constexpr int bytes = span_depth / Block::weights * Block::bytes;
  static constexpr int alignment = alignment_;
  static constexpr int scale_steps = Block::group / step_depth;
  static constexpr bool has_offsets = true;
  static constexpr int zero = 0;
  static_assert(bytes % alignment == 0);

  TREADLE_HOST_DEVICE Span(const uint8_t* data, int place) : data_(data), place_(place) {}

  // 16 where a high nibble is left in place, which spares a shift. x is divided by it instead.
  TREADLE_HOST_DEVICE static constexpr int gain(int /*step*/) { return 1; }

 protected:
  template <class Value>
  TREADLE_HOST_DEVICE Value read(int at) const {
    return *reinterpret_cast<const Value*>(data_ + at);
  }

  // This lane's four of the 16 bytes from `at` on.
  TREADLE_HOST_DEVICE uint32_t own_bytes(int at) const {
    const int own = at + lane_depth * place_;
    if (alignment % 4 == 0 && at % 4 == 0) return read<uint32_t>(own);
    return read<uint16_t>(own) | uint32_t{read<uint16_t>(own + 2)} << 16;
  }

  TREADLE_HOST_DEVICE int place() const { return place_; }

 private:
  const uint8_t* data_;
  int place_;
};

// Eight blocks, each of which opens with its scale, and whose codes exceed their values by `bias`.
template <class Block, int bias>
class EightBlocks : public Span<Block, 4> {
 public:
  using Span<Block, 4>::Span;

  TREADLE_HOST_DEVICE float factor() const { return 1; }
  TREADLE_HOST_DEVICE float scale(int step) const { return from_float16(scale_bits(step)); }
  TREADLE_HOST_DEVICE float offset_factor() const { return bias; }
  TREADLE_HOST_DEVICE uint32_t offsets() const {
    const int own = 2 * Block::bytes * this->place();
    return this->template read<uint16_t>(own) |
           uint32_t{this->template read<uint16_t>(own + Block::bytes)} << 16;
  }

 protected:
  TREADLE_HOST_DEVICE static constexpr int block_of(int step) { return step / 2 * Block::bytes; }

 private:
  TREADLE_HOST_DEVICE uint16_t scale_bits(int step) const {
    return this->template read<uint16_t>(block_of(step));
  }
};

struct Q8_0 : EightBlocks<gguf::Q8_0, 128> {
  using EightBlocks::EightBlocks;

  TREADLE_HOST_DEVICE Codes codes(int step) const {
    return codes_in(own_bytes(block_of(step) + 2 + step % 2 * 16) ^ 0x80808080);
  }
};

struct Q4_0 : EightBlocks<gguf::Q4_0, 8> {
  using EightBlocks::EightBlocks;

  TREADLE_HOST_DEVICE static constexpr int gain(int step) { return step % 2 == 0 ? 1 : 16; }
  TREADLE_HOST_DEVICE Codes codes(int step) const {
    return codes_in(own_bytes(block_of(step) + 2), 15 * gain(step));
  }
};

struct Q5_0 : EightBlocks<gguf::Q5_0, 16> {
  using EightBlocks::EightBlocks;

  TREADLE_HOST_DEVICE Codes codes(int step) const {
    const uint32_t bits = read<uint16_t>(block_of(step) + 2 + step % 2 * 2);
    const uint32_t own_bits = bits >> lane_depth * place() & 15;
    const uint32_t high = own_bits * 0x02040810 & 0x10101010;  // bit i to bit 4 of byte i
    return codes_in(field(own_bytes(block_of(step) + 6), step % 2 * 4, 4) | high);
  }
};

// One block, which opens with two factors and 6-bit multiples of both: see `gguf::six_bit_scale`.
template <class Block>
class SixBitScales : public Span<Block, 4> {
 public:
  using Span<Block, 4>::Span;

  // The multiples are read as float16 numbers too, which is the cheapest way to a float.
  TREADLE_HOST_DEVICE float factor() const { return from_float16(word(factors), 0) * codes_in_one; }
  TREADLE_HOST_DEVICE float scale(int step) const {
    const int run = step / run_steps;
    const Codes four = codes_in(multiples(word(scales), 0, run >= 4));
    return from_float16(run % 2 == 0 ? four.even : four.odd, run / 2 % 2);
  }
  TREADLE_HOST_DEVICE float offset_factor() const {
    return from_float16(word(factors), 1) * codes_in_one;
  }
  TREADLE_HOST_DEVICE uint32_t offsets() const {
    const uint32_t four = multiples(word(minima), 4, this->place() >= 2);
    return pair_in(four, this->place() & 1);
  }

 private:
  // Read where they are used: one wide load would hold four registers throughout.
  enum Word : uint8_t { factors, scales, minima, nibbles };
  TREADLE_HOST_DEVICE uint32_t word(Word which) const {
    return this->template read<uint32_t>(4 * which);
  }

  // Of the first four runs or the last four, in a byte each.
  TREADLE_HOST_DEVICE uint32_t multiples(uint32_t bytes, int nibble, bool is_late) const {
    const uint32_t late = field(word(nibbles), nibble, 4) | field(bytes, 6, 2, 4);
    return is_late ? late : field(bytes, 0, 6);
  }
};

struct Q4_K : SixBitScales<gguf::Q4_K> {
  using SixBitScales::SixBitScales;

  TREADLE_HOST_DEVICE static constexpr int gain(int step) { return step / 2 % 2 == 0 ? 1 : 16; }
  TREADLE_HOST_DEVICE Codes codes(int step) const {
    return codes_in(own_bytes(16 + step / 4 * 32 + step % 2 * 16), 15 * gain(step));
  }
};

struct Q5_K : SixBitScales<gguf::Q5_K> {
  using SixBitScales::SixBitScales;

  TREADLE_HOST_DEVICE Codes codes(int step) const {
    const uint32_t low = own_bytes(48 + step / 4 * 32 + step % 2 * 16);
    const uint32_t high = own_bytes(16 + step % 2 * 16);
    const uint32_t whole = field(low, step / 2 % 2 * 4, 4) | field(high, step / 2, 1, 4);
    return codes_in(whole, 31);  // the form without a mask makes ptxas spill
  }
};

// Its scales change within a run, so `zero` is taken from each code.
struct Q6_K : Span<gguf::Q6_K, 2> {
  using Span::Span;

  static constexpr bool has_offsets = false;
  static constexpr int zero = 32;

  TREADLE_HOST_DEVICE float factor() const { return from_float16(read<uint16_t>(208)); }
  TREADLE_HOST_DEVICE float scale(int step) const { return read<int8_t>(192 + step); }
  TREADLE_HOST_DEVICE Codes codes(int step) const {
    const uint32_t low = own_bytes(step / 8 * 64 + step % 4 * 16);
    const uint32_t high = own_bytes(128 + step / 8 * 32 + step % 2 * 16);
    return codes_in(field(low, step / 4 % 2 * 4, 4) | field(high, step / 2 % 4 * 2, 2, 4));
  }
};

// Calls `visit.template operator()<Reader>()` for every reader. A block type need not have one.
template <class Visitor>
void for_each_reader(const Visitor& visit) {
  visit.template operator()<Q8_0>();
  visit.template operator()<Q4_0>();
  visit.template operator()<Q5_0>();
  visit.template operator()<Q4_K>();
  visit.template operator()<Q5_K>();
  visit.template operator()<Q6_K>();
}

}  // namespace treadle::quantized::spans
