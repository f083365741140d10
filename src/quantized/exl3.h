// The trellis format EXL3, as the CPU and the GPU share it.
//
// A layer is y = B(B(x * suh) Z) * svh, where B is the orthonormal Hadamard transform on runs of
// 128. Each 16 x 16 tile of Z is a ring of bits, each of its 256 values is a function of a window
// of 16 of them (a state), and the windows advance by the bits per weight.
#pragma once

#include <cstdint>

#include "core/integer.h"

namespace treadle::quantized::exl3 {

inline constexpr int tile_side = 16;
inline constexpr int tile_values = tile_side * tile_side;
inline constexpr int rotation = 128;  // the run of B, to which both of Z's sizes are padded
inline constexpr float rotation_norm = 0.08838834764831845F;  // 1 / sqrt(128)

// A rate is given as `half_bits`: twice the bits per weight.
TREADLE_HOST_DEVICE constexpr bool is_rate(int64_t half_bits) {
  return half_bits >= 2 && half_bits <= 16 && (half_bits % 2 == 0 || half_bits <= 7);
}

TREADLE_HOST_DEVICE constexpr int tile_words(int half_bits) { return 4 * half_bits; }
TREADLE_HOST_DEVICE constexpr int tile_bytes(int half_bits) { return 16 * half_bits; }

// The ring is the tile's little-endian 32-bit words, each from its most significant bit down. State
// t is the 16 bits that end just before this position.
TREADLE_HOST_DEVICE constexpr int state_end(int half_bits, int t) {
  return (t + 1) * half_bits / 2;
}

// State t is the low 16 bits of (word `high`, word `low`) >> shift.
struct Window {
  int high;
  int low;
  int shift;  // 0 to 31
};

TREADLE_HOST_DEVICE constexpr Window window(int half_bits, int t) {
  const int last = state_end(half_bits, t) - 1;
  const int low = last / 32;
  return {(low == 0 ? tile_words(half_bits) : low) - 1, low, 31 - last % 32};
}

// A tile is aligned to 2 bytes only.
TREADLE_HOST_DEVICE constexpr uint32_t word(const uint16_t* tile, int index) {
  const int at = 2 * index;
  return tile[at] | uint32_t{tile[at + 1]} << 16;
}

TREADLE_HOST_DEVICE constexpr uint32_t state(const uint16_t* tile, int half_bits, int t) {
  const Window at = window(half_bits, t);
  const uint64_t both = uint64_t{word(tile, at.high)} << 32 | word(tile, at.low);
  return static_cast<uint32_t>(both >> at.shift) & 0xffffU;
}

// Where value t lies in its tile: the row is an input, and the column an output. Eight consecutive
// values are one lane's B operands of two m16n8k16 instructions.
TREADLE_HOST_DEVICE constexpr int row_of(int t) {
  return (t & 1) + (t >> 3 & 3) * 2 + (t >> 1 & 1) * 8;
}
TREADLE_HOST_DEVICE constexpr int column_of(int t) { return (t >> 5) + (t >> 2 & 1) * 8; }

TREADLE_HOST_DEVICE constexpr int index_of(int row, int column) {
  return (row & 1) + row / 8 * 2 + column / 8 * 4 + row % 8 / 2 * 8 + column % 8 * 32;
}

// The numbers are those of TREADLE_CODEBOOK_*.
enum class CodebookKind : uint8_t { three_inst, mcg, mul1 };

// 3inst and mcg add the two float16 halves of (u & halves_mask) ^ halves_flip.
inline constexpr uint32_t halves_mask = 0x8fff8fffU;
inline constexpr uint32_t halves_flip = 0x3b603b60U;

// mul1 is (byte_sum_base + the sum of u's bytes) * byte_sum_step + byte_sum_shift. All three are
// float16 numbers, and the result is exact in float32.
inline constexpr int byte_sum_base = 1024;
inline constexpr float byte_sum_step = 887.0F / 131072;
inline constexpr float byte_sum_shift = -1329.0F / 128;

// Rounds to float16's 11 digits, ties to even. No codebook's value is subnormal there.
TREADLE_HOST_DEVICE constexpr float round_to_float16(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return __builtin_bit_cast(float, (bits + 0xfffU + (bits >> 13 & 1U)) & ~0x1fffU);
}

// A normal float16 number in the low half of `bits`.
TREADLE_HOST_DEVICE constexpr float from_normal_float16(uint32_t bits) {
  const uint32_t magnitude = ((bits & 0x7fffU) << 13) + ((127U - 15) << 23);
  return __builtin_bit_cast(float, magnitude | (bits & 0x8000U) << 16);
}

// Turns a state into a value, by way of u = multiplier * state + increment.
struct Codebook {
  CodebookKind kind = CodebookKind::three_inst;
  uint32_t multiplier = 0;
  uint32_t increment = 0;

  // With a multiplier of 0, the kind's usual one.
  TREADLE_HOST_DEVICE static constexpr Codebook of(CodebookKind kind, uint32_t multiplier = 0) {
    if (kind == CodebookKind::three_inst) return {kind, 89226354U, 64248484U};
    const uint32_t usual = kind == CodebookKind::mcg ? 0xcbac1fedU : 0x83dcd12dU;
    return {kind, multiplier != 0 ? multiplier : usual, 0};
  }

  TREADLE_HOST_DEVICE constexpr bool sums_bytes() const { return kind == CodebookKind::mul1; }

  // Always a float16 number.
  TREADLE_HOST_DEVICE constexpr float value(uint32_t state) const {
    const uint32_t u = multiplier * state + increment;
    if (sums_bytes()) {
      const uint32_t sum = (u & 255U) + (u >> 8 & 255U) + (u >> 16 & 255U) + (u >> 24);
      return round_to_float16(static_cast<float>(byte_sum_base + sum) * byte_sum_step +
                              byte_sum_shift);
    }
    const uint32_t halves = (u & halves_mask) ^ halves_flip;
    return round_to_float16(from_normal_float16(halves) + from_normal_float16(halves >> 16));
  }
};

// The value at a row and a column of one tile.
TREADLE_HOST_DEVICE constexpr float decode(const uint16_t* tile, int half_bits,
                                           const Codebook& codebook, int row, int column) {
  return codebook.value(state(tile, half_bits, index_of(row, column)));
}

}  // namespace treadle::quantized::exl3
