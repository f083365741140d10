// The C entry points of `cache_append`, and the checks that every caller and back end shares.
#include <algorithm>
#include <array>

#include "cache/kernels.h"
#include "core/cache.h"
#include "core/operation.h"
#include "core/overlap.h"

namespace treadle::cache {
namespace {

// Counted from the last.
enum Axis : uint8_t { channel_axis = 1, head_axis, row_axis };

int64_t size(const Tensor& tensor, Axis axis) { return tensor.shape[tensor.rank - axis]; }

// Of a tensor whose first one or two axes are tokens or slots.
Strides strides_of(const Tensor& tensor, int axes) {
  return {axes == 2 ? tensor.stride[0] : 0, tensor.stride[axes - 1]};
}

View view_of(const Tensor& tensor) {
  return {tensor.data, strides_of(tensor, tensor.rank - head_axis),
          tensor.stride[tensor.rank - head_axis], tensor.stride[tensor.rank - channel_axis]};
}

Heads heads_of(const Tensor& tensor, int64_t pairs) {
  if (!tensor) return {};
  return {view_of(tensor), size(tensor, head_axis), size(tensor, channel_axis), pairs};
}

Destination destination_of(const Cache& cache) {
  Destination destination{cache.format, cache.rotated, cache.has_groups(), view_of(cache.values)};
  if (cache.has_groups()) {
    destination.scales = view_of(cache.scales);
  } else {
    destination.tensor_scale = reinterpret_cast<const float*>(cache.scales.data);
  }
  return destination;
}

// Requires k's dtype, and k's shape but for the size of one axis.
void require_like_keys(const Tensor& tensor, const Tensor& k, Axis free_axis) {
  require_same_dtype(tensor, k);
  auto shape = k.shape;
  if (tensor.rank >= free_axis) shape[k.rank - free_axis] = size(tensor, free_axis);
  require_shape(tensor, std::span(shape).first(k.rank));
}

void check_cache(const Cache& cache, const Tensor& source, const Tensor& k_cache) {
  const Tensor& values = cache.values;
  require_partner(cache, source);
  require(values.rank == 4, values.name, " has shape ", values.sizes(),
          ", but must be [pages, page size, heads, head size]");
  require(size(values, head_axis) == size(source, head_axis) &&
              cache.head_dim() == size(source, channel_axis),
          values.name, " has ", size(values, head_axis), " heads of size ", cache.head_dim(),
          ", but ", source.name, " has ", size(source, head_axis), " of size ",
          size(source, channel_axis));
  require(std::ranges::equal(values.sizes().first(2), k_cache.sizes().first(2)), values.name,
          " has ", values.shape[0], " pages of ", values.shape[1], " slots, but k_cache has ",
          k_cache.shape[0], " of ", k_cache.shape[1]);
}

Slots read_slots(const Tensor& slots, const Tensor& k, const Tensor& k_cache) {
  if (slots.dtype != DType::int32 && slots.dtype != DType::int64) {
    fail(TREADLE_INVALID_DTYPE, "slots is ", slots.dtype, ", but must be int32 or int64");
  }
  require_shape(slots, k.sizes().first(k.rank - head_axis));
  return {.data = slots.data,
          .dtype = slots.dtype,
          .strides = strides_of(slots, slots.rank),
          .page_size = k_cache.shape[1],
          .capacity = k_cache.shape[0] * k_cache.shape[1]};
}

void check_slot_values(const Problem& problem) {
  for (int64_t token = 0; token < problem.tokens(); ++token) {
    const int64_t slot = problem.slots.of({token / problem.length, token % problem.length});
    require(slot < problem.slots.capacity, "slots holds ", slot, ", but the cache has ",
            problem.slots.capacity, " slots");
  }
}

void check_overlap(const Cache& k_cache, const Cache& v_cache, const Tensor& q,
                   std::initializer_list<const Tensor*> inputs) {
  const std::array tensors{&k_cache.values, &v_cache.values, &q, &k_cache.scales, &v_cache.scales};
  const auto is_written = [&](const Tensor* tensor) {
    if (tensor == &k_cache.scales) return k_cache.has_groups();
    return tensor == &v_cache.scales ? v_cache.has_groups() : static_cast<bool>(*tensor);
  };
  for (const Tensor* output : tensors) {
    if (!is_written(output)) continue;
    require_no_overlap(*output, inputs);
    for (const Tensor* other : tensors) {
      if (other != output) require_no_overlap(*output, {other});
    }
  }
}

Problem validate(const treadle_cache_append_args& args, const TensorReader& reader) {
  const Tensor k = reader.required(args.k, "k");
  const Tensor v = reader.required(args.v, "v");
  require_float(k);
  require(k.rank == 3 || k.rank == 4, "k has shape ", k.sizes(),
          ", but must be [batch, tokens, heads, head size] or [tokens, heads, head size]");
  require_like_keys(v, k, channel_axis);
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");

  const Cache k_cache =
      read_cache(args.k_cache, args.k_quantization, "k_cache", "k_cache.scales", reader);
  const Cache v_cache =
      read_cache(args.v_cache, args.v_quantization, "v_cache", "v_cache.scales", reader);
  check_cache(k_cache, k, k_cache.values);
  check_cache(v_cache, v, k_cache.values);
  const Tensor slots = reader.required(args.slots, "slots");

  const Tensor q = reader.optional(args.q, "q");
  const Tensor cos = reader.optional(args.cos, "cos");
  const Tensor sin = reader.optional(args.sin, "sin");
  const Tensor positions = reader.optional(args.positions, "positions");
  for (const Tensor* tensor : {&q, &cos, &sin, &positions}) {
    if (*tensor) require(cos && sin, tensor->name, " is given, but needs both cos and sin");
  }
  if (q) require_like_keys(q, k, head_axis);
  const Angles angles = cos ? read_angles(k, cos, sin, positions, reader) : Angles{};
  const int64_t pairs = cos ? cos.shape[1] : 0;

  const Problem problem{
      .dtype = k.dtype,
      .batch = k.rank == 4 ? k.shape[0] : 1,
      .length = size(k, row_axis),
      .q = heads_of(q, pairs),
      .k = heads_of(k, pairs),
      .v = heads_of(v, 0),
      .k_cache = destination_of(k_cache),
      .v_cache = destination_of(v_cache),
      .slots = read_slots(slots, k, k_cache.values),
      .interleaved = args.interleaved != 0,
      .angles = angles,
      .position_strides = strides_of(token_offsets(k, positions), k.rank - head_axis)};
  if (reader.planning()) return problem;
  check_overlap(k_cache, v_cache, q, {&k, &v, &slots, &cos, &sin, &positions});
  if (reader.can_read_values()) check_slot_values(problem);
  return problem;
}

constexpr Operation<treadle_cache_append_args, Problem> operation{
    .name = "cache_append", .defaults = {}, .validate = validate, .kernels = kernels};

}  // namespace
}  // namespace treadle::cache

void treadle_cache_append_args_init(treadle_cache_append_args* args, size_t struct_size) {
  treadle::cache::operation.init(args, struct_size);
}

treadle_status treadle_cache_append_plan(treadle_context* context,
                                         const treadle_cache_append_args* args,
                                         treadle_plan* plan) {
  return treadle::cache::operation.plan(context, args, plan);
}

treadle_status treadle_cache_append(treadle_context* context, const treadle_cache_append_args* args,
                                    const treadle_launch* launch) {
  return treadle::cache::operation.run(context, args, launch);
}
