// The cosines and sines of a rotary embedding, which rope and cache_append apply.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/tensor.h"

namespace treadle {

// cos or sin: [position, pair], with strides in elements.
struct AngleTable {
  const std::byte* data = nullptr;
  int64_t position_stride = 0;
  int64_t pair_stride = 0;

  TREADLE_HOST_DEVICE int64_t offset(int64_t position, int64_t pair) const {
    return position * position_stride + pair * pair_stride;
  }
};

struct Angles {
  DType dtype = DType::float32;
  AngleTable cos, sin;
  int64_t rows = 0;
  const int32_t* positions = nullptr;  // on the device; GPU kernels check them against `rows`

  // `token` is an offset in `token_offsets`.
  TREADLE_HOST_DEVICE int64_t position(int64_t token) const {
    return positions != nullptr ? positions[token] : token;
  }
};

// Checks the arguments that turn `x`, which is [batch, tokens, heads, head size] or lacks the
// batch. `positions` may be absent.
Angles read_angles(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& positions,
                   const TensorReader& reader);

// Has the shape of `x`, and as its offsets each token's in `positions`, or without them its index.
Tensor token_offsets(Tensor x, const Tensor& positions);

}  // namespace treadle
