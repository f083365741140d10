// Reads and checks attention's options, for every operation that takes them.
#pragma once

#include "attention/problem.h"
#include "core/tensor.h"

namespace treadle::attention {

// An axis counted from the last, which is 1. Missing axes are broadcast.
inline int64_t size_from_end(const Tensor& tensor, int axis) {
  return axis <= tensor.rank ? tensor.shape[tensor.rank - axis] : 1;
}

inline int64_t stride_from_end(const Tensor& tensor, int axis) {
  return axis <= tensor.rank ? tensor.stride[tensor.rank - axis] : 0;
}

// The optional inputs besides the offsets of a packed batch.
struct OptionTensors {
  Tensor q_lengths, kv_lengths, kv_starts, alibi_slopes, sinks, bias, mask, block_mask, seed;

  OptionTensors(const treadle_attention_args& args, const TensorReader& reader);

  void require_no_overlap_with(const Tensor& output) const;
};

// Fills in a problem's lengths, masking, score options and sinks. It must have its sizes and its
// row layouts already.
void read_options(const treadle_attention_args& args, const OptionTensors& tensors,
                  const TensorReader& reader, Problem& problem);

}  // namespace treadle::attention
