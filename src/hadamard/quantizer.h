// How a transformed block becomes codes and a scale, on every device.
#pragma once

#include <cstdint>
#include <limits>

#include "cache/quantizer.h"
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

using cache::encode_e4m3;

}  // namespace treadle::hadamard
