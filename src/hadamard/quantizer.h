// How a transformed block becomes codes and a scale, on every device.
#pragma once

#include <cstdint>
#include <limits>

#include "core/dtype.h"

namespace treadle::hadamard {

// The largest magnitude gets the largest code. It takes sums that still lack the factor `after`.
class Quantizer {
 public:
  TREADLE_HOST_DEVICE Quantizer(DType codes, float largest_sum, float after)
      : scale_(largest_sum * (after * (codes == DType::int8 ? 1.0F / 127 : 1.0F / 448))) {
    // A subnormal scale would have no finite inverse.
    const float normal = scale_ < least_scale ? least_scale : scale_;
    scale_ = largest_sum == 0 ? 0 : normal;
#ifdef __CUDA_ARCH__
    factor_ = __fdividef(after, normal);  // an exact quotient is a call, which costs registers
#else
    factor_ = after / normal;
#endif
  }

  TREADLE_HOST_DEVICE float scale() const { return scale_; }

  // What turns a sum into its code, before rounding.
  TREADLE_HOST_DEVICE float factor() const { return factor_; }

 private:
  static constexpr float least_scale = std::numeric_limits<float>::min();

  float scale_;
  float factor_;
};

// Floats around this one are 1 apart, so adding it leaves an int8 code in the sum's lowest byte.
inline constexpr float integer_shifter = 0x1.8p23F;

// The nearest e4m3 code, ties to even, of a value that is within its range. It need not saturate as
// a cache's encoder does, so it is half as long, and has no choice that keeps loops from
// vectorising.
TREADLE_HOST_DEVICE uint32_t nearest_e4m3(float value) {
  constexpr uint32_t least_normal = (127U - 6U) << 23;
  const auto bits = __builtin_bit_cast(uint32_t, value);
  const uint32_t exponent = bits & 0x7f800000U;
  const uint32_t binade = exponent > least_normal ? exponent : least_normal;
  // Floats from 2^20 times a binade's start on are as far apart as its codes, so the sum rounds.
  const uint32_t shifter = binade + (20U << 23);
  const float sum =
      __builtin_bit_cast(float, bits & 0x7fffffffU) + __builtin_bit_cast(float, shifter);
  const uint32_t steps = __builtin_bit_cast(uint32_t, sum) - shifter;
  return (((binade - least_normal) >> 20) + steps) | (bits >> 24 & 0x80U);
}

}  // namespace treadle::hadamard
