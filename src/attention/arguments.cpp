#include "attention/arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/error.h"
#include "core/overlap.h"

namespace treadle::attention {
namespace {

int64_t window_side(int64_t side, const char* name) {
  require(side >= 0 || side == TREADLE_WINDOW_OPEN, "the window's ", name, " side is ", side,
          ", but must be open or at least 0");
  return side == TREADLE_WINDOW_OPEN ? Masking::open : std::min(side, Masking::open);
}

int offset_of(int64_t offset, const char* name) {
  require(offset >= 0 && offset <= max_count, name, " is ", offset, ", but must be from 0 to ",
          max_count);
  return static_cast<int>(offset);
}

Masking masking_of(const treadle_attention_args& args) {
  const bool top_left = args.align == TREADLE_ALIGN_TOP_LEFT;
  require(top_left || args.align == TREADLE_ALIGN_BOTTOM_RIGHT, "align is ", args.align,
          ", but must be TREADLE_ALIGN_BOTTOM_RIGHT or TREADLE_ALIGN_TOP_LEFT");
  const int64_t right = window_side(args.window_right, "right");
  return {.left = window_side(args.window_left, "left"),
          .right = args.causal != 0 ? 0 : right,
          .shift = offset_of(args.q_offset, "q_offset") - offset_of(args.k_offset, "k_offset"),
          .top_left = top_left};
}

float softcap_of(double softcap) {
  constexpr double limit = 1e30;
  require(softcap == 0 || (softcap >= 1 / limit && softcap <= limit), "softcap is ", softcap,
          ", but must be from ", 1 / limit, " to ", limit, ", or 0 for none");
  return static_cast<float>(softcap);
}

Dropout dropout_of(const treadle_attention_args& args, const Tensor& seed) {
  require(args.dropout >= 0 && args.dropout < 1, "dropout is ", args.dropout,
          ", but must be at least 0 and below 1");
  if (seed) {
    if (seed.dtype != DType::uint64) require_dtype(seed, DType::int64);
    require(seed.elements() == 1, "seed has shape ", seed.sizes(), ", but must have one element");
  }
  if (args.dropout == 0) return {};
  constexpr double draws = 1 << 16;
  const double threshold = std::clamp(std::floor(args.dropout * draws + 0.5), 1.0, draws - 1);
  return {.seed_value = args.seed,
          .seed_address = reinterpret_cast<const uint64_t*>(seed.data),
          .threshold = static_cast<uint32_t>(threshold),
          .factor = static_cast<float>(1 / (1 - args.dropout)),
          .q_offset = offset_of(args.q_offset, "q_offset"),
          .k_offset = offset_of(args.k_offset, "k_offset")};
}

// The last `free_axes` may have any size.
void require_broadcast(const Tensor& tensor, std::span<const int64_t> sizes, int free_axes,
                       const char* meaning) {
  bool fits = tensor.rank <= std::ssize(sizes);
  for (int axis = free_axes + 1; axis <= std::ssize(sizes); ++axis) {
    const int64_t size = size_from_end(tensor, axis);
    fits = fits && (size == 1 || size == sizes[sizes.size() - axis]);
  }
  require(fits, tensor.name, " has shape ", tensor.sizes(), ", which does not broadcast to ",
          sizes.first(sizes.size() - free_axes), meaning);
}

ScoreView head_view_of(const Tensor& tensor, const Problem& problem) {
  if (!tensor) return {};
  require_float(tensor);
  require_broadcast(tensor, std::array<int64_t, 2>{problem.batch, problem.heads}, 0,
                    " (batch, heads)");
  return {.data = tensor.data,
          .batch_stride = stride_from_end(tensor, 2),
          .head_stride = stride_from_end(tensor, 1),
          .dtype = tensor.dtype,
          .given = true};
}

// Lowers `most` to the rows that an axis of blocks covers.
void cover(int& most, int64_t blocks, int block) {
  if (blocks == 1) return;
  most = static_cast<int>(std::min<int64_t>(most, std::min<int64_t>(blocks, max_count) * block));
}

// Of a tensor with an element for each block of scores.
ScoreView score_view_of(const Tensor& tensor, int block_queries, int block_keys, Problem& problem) {
  const std::array<int64_t, 4> sizes{problem.batch, problem.heads,
                                     ceil_div(problem.queries.rows, block_queries),
                                     ceil_div(problem.keys.rows, block_keys)};
  if (problem.packed) {
    require_broadcast(tensor, sizes, 2, " (batch, heads) followed by queries and keys");
  } else if (problem.page_table) {
    require_broadcast(tensor, sizes, 1,
                      " (batch, heads, queries or their blocks) followed by keys");
  } else {
    require_broadcast(tensor, sizes, 0,
                      block_queries == 1 && block_keys == 1
                          ? " (batch, heads, queries, keys)"
                          : " (batch, heads, blocks of queries, blocks of keys)");
  }
  cover(problem.scores.most_queries, size_from_end(tensor, 2), block_queries);
  cover(problem.scores.most_keys, size_from_end(tensor, 1), block_keys);
  return {.data = tensor.data,
          .batch_stride = stride_from_end(tensor, 4),
          .head_stride = stride_from_end(tensor, 3),
          .query_stride = stride_from_end(tensor, 2),
          .key_stride = stride_from_end(tensor, 1),
          .dtype = tensor.dtype,
          .given = true};
}

void require_mask_dtype(const Tensor& tensor) {
  if (tensor.dtype == DType::boolean || tensor.dtype == DType::uint8) return;
  fail(TREADLE_INVALID_DTYPE, tensor.name, " is ", tensor.dtype, ", but must be bool or uint8");
}

BlockMask block_mask_of(const Tensor& tensor, std::span<const int64_t> size, Problem& problem) {
  require(size[0] >= 1 && size[1] >= 1, "block_size is ", size, ", but both must be at least 1");
  if (!tensor) return {};
  require_mask_dtype(tensor);
  const auto queries = static_cast<int>(std::min<int64_t>(size[0], max_count));
  const auto keys = static_cast<int>(std::min<int64_t>(size[1], max_count));
  const ScoreView blocks = score_view_of(tensor, queries, keys, problem);
  return {blocks, blocks.query_stride == 0 ? max_count : queries,
          blocks.key_stride == 0 ? max_count : keys};
}

PerSequence per_sequence_of(const Tensor& tensor, const RowLayout& layout, const Problem& problem,
                            bool is_readable) {
  if (!tensor) return {};
  require_dtype(tensor, DType::int32);
  require_shape(tensor, std::array<int64_t, 1>{problem.batch});
  const PerSequence values{reinterpret_cast<const int32_t*>(tensor.data), tensor.stride[0], true};
  for (int index = 0; is_readable && index < problem.batch; ++index) {
    const int value = values.at(index, 0);
    const int rows = layout.of(index).count;
    require(value >= 0 && value <= rows, tensor.name, "[", index, "] is ", value,
            ", but must be from 0 to the sequence's ", rows, " tokens");
  }
  return values;
}

void require_covered(const Tensor& tensor, int64_t block_queries, int64_t block_keys,
                     const Problem& problem) {
  if (!tensor) return;
  const int64_t rows = size_from_end(tensor, 2);
  const int64_t columns = size_from_end(tensor, 1);
  for (int index = 0; index < problem.batch; ++index) {
    const int queries = problem.q_lengths.at(index, problem.queries.of(index).count);
    const int keys = problem.kv_lengths.at(index, problem.keys.of(index).count);
    require((rows == 1 || ceil_div(queries, block_queries) <= rows) &&
                (columns == 1 || ceil_div(keys, block_keys) <= columns),
            tensor.name, " has shape ", tensor.sizes(), ", which is too short for sequence ", index,
            " with ", queries, " queries and ", keys, " keys");
  }
}

}  // namespace

OptionTensors::OptionTensors(const treadle_attention_args& args, const TensorReader& reader)
    : q_lengths(reader.optional(args.q_lengths, "q_lengths")),
      kv_lengths(reader.optional(args.kv_lengths, "kv_lengths")),
      kv_starts(reader.optional(args.kv_starts, "kv_starts")),
      alibi_slopes(reader.optional(args.alibi_slopes, "alibi_slopes")),
      sinks(reader.optional(args.sinks, "sinks")),
      bias(reader.optional(args.bias, "bias")),
      mask(reader.optional(args.mask, "mask")),
      block_mask(reader.optional(args.block_mask, "block_mask")),
      seed(reader.optional(args.seed_tensor, "seed")) {}

void OptionTensors::require_no_overlap_with(const Tensor& output) const {
  for (const Tensor* input : {&q_lengths, &kv_lengths, &kv_starts, &alibi_slopes, &sinks, &bias,
                              &mask, &block_mask, &seed}) {
    if (*input) require_no_overlap(output, {input});
  }
}

void read_options(const treadle_attention_args& args, const OptionTensors& tensors,
                  const TensorReader& reader, Problem& problem) {
  const bool is_readable = reader.can_read_values();
  problem.q_lengths = per_sequence_of(tensors.q_lengths, problem.queries, problem, is_readable);
  problem.kv_lengths = per_sequence_of(tensors.kv_lengths, problem.keys, problem, is_readable);
  problem.kv_starts = per_sequence_of(tensors.kv_starts, problem.keys, problem, is_readable);
  problem.masking = masking_of(args);
  problem.sinks = head_view_of(tensors.sinks, problem);

  ScoreOptions& scores = problem.scores;
  scores.softcap = softcap_of(args.softcap);
  scores.slopes = head_view_of(tensors.alibi_slopes, problem);
  if (tensors.bias) {
    require_float(tensors.bias);
    scores.bias = score_view_of(tensors.bias, 1, 1, problem);
  }
  if (tensors.mask) {
    require_mask_dtype(tensors.mask);
    scores.mask = score_view_of(tensors.mask, 1, 1, problem);
  }
  scores.block_mask = block_mask_of(tensors.block_mask, args.block_size, problem);
  scores.dropout = dropout_of(args, tensors.seed);

  if (!is_readable || !(problem.packed || problem.page_table)) return;
  require_covered(tensors.bias, 1, 1, problem);
  require_covered(tensors.mask, 1, 1, problem);
  require_covered(tensors.block_mask, std::min<int64_t>(args.block_size[0], max_count),
                  std::min<int64_t>(args.block_size[1], max_count), problem);
}

}  // namespace treadle::attention
