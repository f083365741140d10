// Reads and checks a caller's quantized weight.
#pragma once

#include "core/tensor.h"
#include "quantized/problem.h"

namespace treadle::quantized {

// What messages call a weight and its tensors.
struct WeightNames {
  const char* whole;
  const char* blocks;
  const char* trellis;
  const char* suh;
  const char* svh;
};

// With the tensors that it lies in, which an output must not overlap.
struct CheckedWeight {
  Weight weight;
  Tensor data;
  Tensor suh;  // optional
  Tensor svh;  // optional

  void require_apart_from(const Tensor& out) const;
};

CheckedWeight read_weight(const treadle_quantized_weight* given, const WeightNames& names,
                          const TensorReader& reader);

}  // namespace treadle::quantized
