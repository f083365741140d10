// How values become the codes and scales of core/quantized.h. Every step is integer arithmetic or
// one IEEE operation, so that all devices write the same bytes.
#pragma once

#include <cstdint>

#include "core/quantized.h"

namespace treadle::cache {

inline constexpr float largest_float16 = 65504;

TREADLE_HOST_DEVICE uint32_t bits_in(float value) { return __builtin_bit_cast(uint32_t, value); }
TREADLE_HOST_DEVICE float float_in(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Both give the bound for NaN.
TREADLE_HOST_DEVICE float at_most(float value, float most) { return value < most ? value : most; }
TREADLE_HOST_DEVICE float at_least(float value, float least) {
  return value > least ? value : least;
}

// A value's bits with the sign last. The largest of a group's is that of its NaN if it has one, and
// otherwise that of its extreme value, in whatever order they are compared.
TREADLE_HOST_DEVICE uint32_t extremity(float value) {
  return bits_in(value) << 1 | bits_in(value) >> 31;
}

// The bits of the least float16 that is not below `value`, which is from 0 to `largest_float16`.
TREADLE_HOST_DEVICE uint16_t float16_above(float value) {
  if (value >= 0x1p-14F) return (bits_in(value) - ((127U - 15U) << 23) + 0x1fffU) >> 13;
  const float steps = value * 0x1p24F;  // of a subnormal
  const auto whole = static_cast<uint32_t>(steps);
  return whole + (static_cast<float>(whole) < steps ? 1 : 0);
}

// Rounds to nearest, ties to even, and saturates at 448.
TREADLE_HOST_DEVICE uint32_t encode_e4m3(float value) {
  const uint32_t magnitude = bits_in(value) & 0x7fffffffU;
  const uint32_t bits = magnitude < bits_in(448) ? magnitude : bits_in(448);
  const uint32_t normal = (bits - ((127U - 7U) << 23) + 0x7ffffU + (bits >> 20 & 1U)) >> 20;
  // Floats from 2^14 on are 2^-9 apart, as e4m3's subnormals are, so the addition rounds.
  const uint32_t subnormal = bits_in(float_in(bits) + 0x1p14F) & 0xfU;
  const uint32_t finite = (bits < bits_in(0x1p-6F) ? subnormal : normal) | (bits_in(value) >> 31)
                                                                               << 7;
  return magnitude > 0x7f800000U ? 0x7fU : finite;
}

// The nearest integer from `least` to `most`, ties to even, as a two's complement byte.
TREADLE_HOST_DEVICE uint32_t encode_integer(float value, float least, float most) {
  constexpr float whole_numbers = 0x1.8p23F;  // floats around it are 1 apart
  return bits_in(at_most(at_least(value, least), most) + whole_numbers) & 0xffU;
}

TREADLE_HOST_DEVICE float inverse_of(float scale) { return scale == 0 ? 0 : 1 / scale; }

// Quantizes one group.
template <CacheFormat format>
class GroupQuantizer {
 public:
  // The extreme value gets the code of the largest magnitude. In int4 that is -8, which has no
  // opposite, so the scale has a sign. It is rounded away from zero, and then clips nothing.
  TREADLE_HOST_DEVICE explicit GroupQuantizer(uint32_t largest_extremity) {
    const float magnitude = float_in(largest_extremity >> 1);
    scale_ = float16_above(at_most(magnitude / largest_code, largest_scale));
    if (format == CacheFormat::int4 && largest_extremity % 2 == 0 && scale_ != 0) scale_ |= 0x8000U;
    if (largest_extremity >> 1 > 0x7f800000U) scale_ = 0x7e00;  // NaN
    inverse_ = inverse_of(read_float(&scale_, DType::float16, 0));
  }

  // The bits of a float16.
  TREADLE_HOST_DEVICE uint16_t scale() const { return scale_; }

  // The byte, or in int4 the nibble.
  TREADLE_HOST_DEVICE uint32_t operator()(float value) const {
    const float code = value * inverse_;
    if constexpr (format == CacheFormat::int8) return encode_integer(code, -127, 127);
    if constexpr (format == CacheFormat::int4) return (encode_integer(code, -8, 7) + 8) & 0xfU;
    return encode_e4m3(code);
  }

 private:
  static constexpr float largest_code = format == CacheFormat::int8   ? 127
                                        : format == CacheFormat::int4 ? 8
                                                                      : 448;

  // The largest float16 that leaves every code times it finite in float16.
  static constexpr float largest_scale = format == CacheFormat::int8   ? 515.5F
                                         : format == CacheFormat::int4 ? 8188.0F
                                                                       : 146.125F;
  static_assert(largest_code * largest_scale <= largest_float16);

  uint16_t scale_;
  float inverse_;
};

// Quantizes to fp8 with the scale that the caller chose for a whole tensor.
class TensorQuantizer {
 public:
  TREADLE_HOST_DEVICE explicit TensorQuantizer(float scale) : inverse_(inverse_of(scale)) {
    // The last code that stays finite in float16 when it is decoded.
    const float size = float_in(bits_in(scale) & 0x7fffffffU);
    last_ = encode_e4m3(at_most(largest_float16 / size, 448));
    if (last_ > 0 && decode_e4m3(last_) * size > largest_float16) --last_;
  }

  TREADLE_HOST_DEVICE uint32_t operator()(float value) const {
    const uint32_t byte = encode_e4m3(value * inverse_);
    const uint32_t magnitude = byte & 0x7fU;
    return magnitude > last_ && magnitude != 0x7f ? (byte & 0x80U) | last_ : byte;
  }

 private:
  float inverse_;
  uint32_t last_;
};

}  // namespace treadle::cache
