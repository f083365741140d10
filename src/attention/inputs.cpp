#include "attention/inputs.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "core/overlap.h"

namespace treadle::attention {
namespace {

// A tensor's axes counted from the last, which is where dense and packed shapes agree.
enum Axis { channel_axis = 1, head_axis, row_axis, batch_axis };

int64_t size(const Tensor& tensor, Axis axis) { return tensor.shape[tensor.rank - axis]; }

int head_dim_of(const Tensor& tensor, int64_t head_dim) {
  require(head_dim >= 1 && head_dim <= max_head_dim, tensor.name, " has head size ", head_dim,
          ", but it must be from 1 to ", max_head_dim);
  return static_cast<int>(head_dim);
}

Quantization storage_of(const Cache& cache) {
  Quantization storage{.format = cache.format, .rotated = cache.rotated};
  storage.has_groups = cache.has_groups();
  if (storage.has_groups) {
    storage.scales = view_of(cache.scales);
  } else {
    storage.tensor_scale = reinterpret_cast<const float*>(cache.scales.data);
  }
  return storage;
}

void check_rank(const Tensor& input, bool packed) {
  require(input.rank == (packed ? 3 : 4), input.name, " has shape ", input.sizes(),
          packed ? ", but with cu_seqlens_q it must be [tokens, heads, head size]"
                 : ", but without cu_seqlens_q it must be [batch, tokens, heads, head size]");
}

void check_rank_of_pages(const Tensor& input) {
  require(input.rank == 4 && size(input, row_axis) >= 1, input.name, " has shape ", input.sizes(),
          ", but with page_table it must be [pages, page size, heads, head size], and a page must "
          "have a row");
}

void check_inputs(const Tensor& q, const Cache& keys, const Cache& values, bool packed,
                  bool paged) {
  require_float(q);
  check_rank(q, packed);
  for (const Cache* cache : {&keys, &values}) {
    require_partner(*cache, q);
    paged ? check_rank_of_pages(cache->values) : check_rank(cache->values, packed);
  }
  const Tensor& k = keys.values;
  const Tensor& v = values.values;
  require(packed || paged || size(k, batch_axis) == size(q, batch_axis), "k has a batch of ",
          k.shape[0], ", but q has ", q.shape[0]);
  require(keys.head_dim() == size(q, channel_axis), "k has head size ", keys.head_dim(),
          ", but q has ", size(q, channel_axis));
  const int64_t heads = size(q, head_axis);
  const int64_t kv_heads = size(k, head_axis);
  require(kv_heads > 0 ? heads % kv_heads == 0 : heads == 0, "k has ", kv_heads,
          " heads, which does not divide q's ", heads);
  require(std::ranges::equal(k.sizes().first(k.rank - 1), v.sizes().first(v.rank - 1)),
          "v has shape ", v.sizes(), ", but must match k's ", k.sizes(), " up to the head size");
}

void check_outputs(const Tensor& q, const Cache& v, const Tensor& out, const Tensor& lse) {
  auto out_shape = q.shape;
  out_shape[q.rank - channel_axis] = v.head_dim();
  require_shape(out, std::span(out_shape).first(q.rank));
  if (!lse) return;
  const std::array lse_shape{q.shape[0], size(q, head_axis), size(q, row_axis)};
  require_dtype(lse, DType::float32);
  require_shape(lse, std::span(lse_shape).last(q.rank - 1));
}

RowLayout layout_of(const Tensor& tensor, const Tensor& offsets, const TensorReader& reader) {
  RowLayout layout{.rows = count_of(tensor, size(tensor, row_axis), "tokens")};
  if (!offsets) return layout;
  require_dtype(offsets, DType::int32);
  require(offsets.rank == 1 && offsets.shape[0] >= 1, offsets.name, " has shape ", offsets.sizes(),
          ", but must be [batch + 1]");
  const int entries = count_of(offsets, offsets.shape[0], "entries");
  layout.offsets = reinterpret_cast<const int32_t*>(offsets.data);
  layout.offset_stride = offsets.stride[0];

  if (!reader.can_read_values()) return layout;
  for (int index = 0, previous = 0; index < entries; previous = layout.offset(index++)) {
    require(layout.offset(index) >= previous && layout.offset(index) <= layout.rows, offsets.name,
            "[", index, "] is ", layout.offset(index), ", but must be from ", previous, " to ",
            tensor.name, "'s ", layout.rows, " tokens");
  }
  return layout;
}

PageTable page_table_of(const Tensor& table, const Tensor& k, int batch) {
  require_dtype(table, DType::int32);
  require(table.rank == 2 && table.shape[0] == batch, "page_table has shape ", table.sizes(),
          ", but must be [batch, pages of a sequence] for a batch of ", batch);
  return {.data = reinterpret_cast<const int32_t*>(table.data),
          .batch_stride = table.stride[0],
          .entry_stride = table.stride[1],
          .page_size = count_of(k, size(k, row_axis), "tokens in a page"),
          .pages = count_of(k, size(k, batch_axis), "pages")};
}

RowLayout paged_layout_of(const Tensor& table, int page_size) {
  const int64_t entries = count_of(table, table.shape[1], "entries for each sequence");
  return {.rows = count_of(table, entries * page_size, "tokens for each sequence")};
}

// The entries of keys that no query sees may hold anything.
void check_pages(const Problem& problem) {
  const PageTable& table = problem.page_table;
  for (int index = 0; index < problem.batch; ++index) {
    const Sequence sequence = problem.sequence(index);
    if (sequence.queries.count == 0) continue;
    const int begin = sequence.band.key_begin(0);
    const int end = sequence.band.key_end(sequence.queries.count - 1);
    if (begin >= end) continue;
    for (int entry = begin / table.page_size; entry <= (end - 1) / table.page_size; ++entry) {
      const int page = table.page(index, entry);
      require(table.holds(page), "page_table[", index, ", ", entry, "] is ", page,
              ", but must be at least 0 and below k's ", table.pages, " pages");
    }
  }
}

int splits_of(int64_t splits) {
  require(splits >= 0 && splits <= TREADLE_MAX_SPLITS, "num_splits is ", splits,
          ", but must be from 1 to ", TREADLE_MAX_SPLITS, ", or 0 to leave it open");
  return static_cast<int>(splits);
}

float scale_of(const treadle_attention_args& args, int head_dim) {
  if (std::isnan(args.scale)) return static_cast<float>(1 / std::sqrt(head_dim));
  // Kernels multiply it by log2(e).
  require(std::abs(args.scale) <= std::numeric_limits<float>::max() / 2, "scale is ", args.scale,
          ", which is beyond float32's range");
  return static_cast<float>(args.scale);
}

}  // namespace

View view_of(const Tensor& tensor) {
  return {tensor.data, stride_from_end(tensor, batch_axis), stride_from_end(tensor, row_axis),
          stride_from_end(tensor, head_axis), stride_from_end(tensor, channel_axis)};
}

View lse_view_of(const Tensor& lse) {
  return {.data = lse.data,
          .batch_stride = stride_from_end(lse, 3),
          .row_stride = stride_from_end(lse, 1),
          .head_stride = stride_from_end(lse, 2)};
}

int count_of(const Tensor& tensor, int64_t count, const char* things) {
  require(count <= max_count, tensor.name, " has ", count, " ", things, ", but the limit is ",
          max_count);
  return static_cast<int>(count);
}

DType out_dtype_of(const treadle_attention_args& args, const Tensor& q, const Tensor& out) {
  if (args.out_dtype.bits == 0) {
    require_same_dtype(out, q);
  } else {
    require_dtype(out, read_dtype(args.out_dtype, "out_dtype"));
    require_float(out);
  }
  return out.dtype;
}

Inputs::Inputs(const treadle_attention_args& args, const treadle_tensor* values,
               const TensorReader& reader)
    : q(reader.required(args.q, "q")),
      k(read_cache(args.k, args.k_quantization, "k", "k.scales", reader)),
      v(read_cache(values, args.v_quantization, "v", "v.scales", reader)),
      q_offsets(reader.optional(args.cu_seqlens_q, "cu_seqlens_q")),
      k_offsets(args.cu_seqlens_k != nullptr ? reader.required(args.cu_seqlens_k, "cu_seqlens_k")
                                             : q_offsets),
      page_table(reader.optional(args.page_table, "page_table")),
      options(args, reader) {
  require(args.reserved == 0, "args.reserved is ", args.reserved, ", but must be 0");
  require(!paged() || args.cu_seqlens_k == nullptr,
          "cu_seqlens_k is given with page_table, whose sequences kv_lengths measures");
  require(!paged() || options.kv_lengths, "page_table is given without kv_lengths");
  require(packed() || !k_offsets, "cu_seqlens_k is given without cu_seqlens_q");
  check_inputs(q, k, v, packed(), paged());
}

void Inputs::require_no_overlap_with(const Tensor& output) const {
  require_no_overlap(output, {&q, &k.values, &k.scales, &v.values, &v.scales, &q_offsets,
                              &k_offsets, &page_table});
  options.require_no_overlap_with(output);
}

Problem problem_of(const treadle_attention_args& args, const Inputs& inputs,
                   const TensorReader& reader) {
  const auto& [q, k, v, q_offsets, k_offsets, page_table, options] = inputs;
  const bool packed = inputs.packed();
  const RowLayout queries = layout_of(q, q_offsets, reader);
  if (packed) require_shape(k_offsets, q_offsets.sizes());
  const int head_dim = head_dim_of(q, size(q, channel_axis));
  Problem problem{.dtype = q.dtype,
                  .q = view_of(q),
                  .k = view_of(k.values),
                  .v = view_of(v.values),
                  .queries = queries,
                  .packed = packed,
                  .batch = count_of(q, packed ? q_offsets.shape[0] - 1 : q.shape[0], "sequences"),
                  .heads = count_of(q, size(q, head_axis), "heads"),
                  .kv_heads = count_of(k.values, size(k.values, head_axis), "heads"),
                  .head_dim = head_dim,
                  .value_dim = head_dim_of(v.values, v.head_dim()),
                  .scale = scale_of(args, head_dim),
                  .k_storage = storage_of(k),
                  .v_storage = storage_of(v),
                  .splits = splits_of(args.num_splits),
                  .batch_invariant = args.batch_invariant != 0};
  if (inputs.paged()) {
    problem.page_table = page_table_of(page_table, k.values, problem.batch);
    problem.keys = paged_layout_of(page_table, problem.page_table.page_size);
  } else {
    problem.keys = layout_of(k.values, k_offsets, reader);
  }
  read_options(args, options, reader, problem);
  if (inputs.paged() && reader.can_read_values()) check_pages(problem);
  return problem;
}

Problem problem_of(const treadle_attention_args& args, const Inputs& inputs, const Tensor& out,
                   const Tensor& lse, const TensorReader& reader) {
  const DType out_dtype = out_dtype_of(args, inputs.q, out);
  check_outputs(inputs.q, inputs.v, out, lse);
  Problem problem = problem_of(args, inputs, reader);
  problem.out = view_of(out);
  problem.lse = lse_view_of(lse);
  problem.out_dtype = out_dtype;
  return problem;
}

}  // namespace treadle::attention
