// Reads and checks the tensors of `treadle_attention_args`, for every operation that takes them.
#pragma once

#include <limits>

#include "attention/arguments.h"
#include "core/cache.h"

namespace treadle::attention {

inline constexpr treadle_attention_args defaults{.scale = std::numeric_limits<double>::quiet_NaN(),
                                                 .window_left = TREADLE_WINDOW_OPEN,
                                                 .window_right = TREADLE_WINDOW_OPEN,
                                                 .block_size = {128, 128}};

// What a call reads, checked against each other.
struct Inputs {
  Tensor q;
  Cache k, v;
  Tensor q_offsets, k_offsets, page_table;
  OptionTensors options;

  Inputs(const treadle_attention_args& args, const treadle_tensor* values,
         const TensorReader& reader);

  bool packed() const { return static_cast<bool>(q_offsets); }
  bool paged() const { return static_cast<bool>(page_table); }

  void require_no_overlap_with(const Tensor& output) const;
};

// All of a problem but its `out` and `lse`.
Problem problem_of(const treadle_attention_args& args, const Inputs& inputs,
                   const TensorReader& reader);

// With them, whose dtypes and shapes it checks. `lse` may be absent.
Problem problem_of(const treadle_attention_args& args, const Inputs& inputs, const Tensor& out,
                   const Tensor& lse, const TensorReader& reader);

// Of [batch, row, head, channel] and of [batch, head, row], or of either without its batch axis.
View view_of(const Tensor& tensor);
View lse_view_of(const Tensor& lse);

// Refuses more than `max_count` of a tensor's `things`.
int count_of(const Tensor& tensor, int64_t count, const char* things);

// Checks that `out` has the dtype that `args` asks for, or else q's.
DType out_dtype_of(const treadle_attention_args& args, const Tensor& q, const Tensor& out);

}  // namespace treadle::attention
