// A valid call of `rms_norm_backward`, and the arithmetic of one row.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "norm/problem.h"

namespace treadle::norm::backward {

enum Operand : uint8_t { dx_operand, x_operand, d_out_operand, d_residual_operand, operand_count };

// With normal = x * factor and d_normal = d_out * (weight + offset):
//   dx = factor * (d_normal - normal * along) + d_residual,    d_weight = sum of d_out * normal
struct RowTerms {
  float factor;
  float along;  // the mean of d_normal * normal

  // From the sums of x^2 and of d_normal * x, in which each x was multiplied by `shrink`.
  TREADLE_HOST_DEVICE static RowTerms of(const Scaling& scaling, float squares, float products,
                                         float shrink) {
    const float factor = scaling.factor(squares, shrink);
    return {factor, products * scaling.inverse_columns * (factor / shrink)};
  }
};

struct Problem {
  DType dtype = DType::float32;  // of x, dx and d_residual
  DType d_out_dtype = DType::float32;
  bool has_d_residual = false;
  bool has_d_weight = false;
  std::byte* dx = nullptr;
  const std::byte* x = nullptr;  // what was normalised
  const std::byte* d_out = nullptr;
  const std::byte* d_residual = nullptr;  // x's view stands in for an absent one
  float* d_weight = nullptr;
  int64_t d_weight_stride = 1;
  Weight weight;
  Scaling scaling;
  Loops<operand_count> loops;

  // With no rows, d_weight is still set to zero.
  bool empty() const { return (has_d_weight ? loops.columns() : loops.elements()) == 0; }

  bool has_dense_rows() const {
    return std::ranges::all_of(loops.loop[0].stride, [](int64_t stride) { return stride == 1; });
  }
};

}  // namespace treadle::norm::backward
