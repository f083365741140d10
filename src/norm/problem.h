// A valid call of `rms_norm`, and the arithmetic that turns a row's squares into its factor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/dtype.h"
#include "core/loops.h"

namespace treadle::norm {

enum Operand : uint8_t { out_operand, x_operand, residual_operand, operand_count };

struct Weight {
  const std::byte* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::float32;
  float offset = 0;  // added to each element
};

// The squares of bfloat16 and float32 values can overflow float32. Such a row is summed again with
// its values shrunk, so that the largest square is 2^64 and the sum still about 2^-64 or more.
struct Scaling {
  static constexpr float shrunk = 0x1p-96F;

  float inverse_columns = 0;
  float eps = 0;

  // `squares` is the sum over a row whose values were each multiplied by `shrink`.
  TREADLE_HOST_DEVICE float mean(float squares, float shrink) const {
    return squares * inverse_columns + eps * shrink * shrink;
  }

  TREADLE_HOST_DEVICE bool overflows(float squares) const {
    return mean(squares, 1) > std::numeric_limits<float>::max();
  }

  // What the row's own values are multiplied by.
  TREADLE_HOST_DEVICE float factor(float squares, float shrink) const {
#ifdef __CUDA_ARCH__
    return shrink * rsqrtf(mean(squares, shrink));
#else
    return shrink / std::sqrt(mean(squares, shrink));
#endif
  }
};

struct Problem {
  DType dtype = DType::float32;
  DType residual_dtype = DType::float32;  // `dtype` if there is no residual
  bool has_residual = false;
  std::byte* out = nullptr;  // may be `x`
  const std::byte* x = nullptr;
  std::byte* residual = nullptr;
  Weight weight;
  Scaling scaling;
  Loops<operand_count> loops;  // an absent residual has x's strides

  bool empty() const { return loops.elements() == 0; }

  bool has_dense_rows() const {
    return std::ranges::all_of(loops.loop[0].stride, [](int64_t stride) { return stride == 1; });
  }
};

}  // namespace treadle::norm
