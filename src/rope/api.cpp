// The C entry points of `rope`, and the checks that every caller and back end shares.
#include <algorithm>

#include "core/operation.h"
#include "core/overlap.h"
#include "rope/kernels.h"

namespace treadle::rope {
namespace {

// x's axes, counted from the last.
enum Axis : uint8_t { channel_axis = 1, head_axis, token_axis };

void check_tables(const Tensor& cos, const Tensor& sin, const Tensor& x) {
  require_float(cos);
  require(cos.rank == 2, "cos has shape ", cos.sizes(), ", but must be [positions, pairs]");
  require_same_dtype(sin, cos);
  require_shape(sin, cos.sizes());
  const int64_t head_dim = x.shape[x.rank - channel_axis];
  require(2 * cos.shape[1] <= head_dim, "cos has ", cos.shape[1],
          " columns, one for each pair of channels, but x has head size ", head_dim);
}

// Has the shape of `like`, and as its offsets the indices along one axis.
Tensor counter(Tensor like, Axis axis) {
  like.stride.fill(0);
  like.stride[like.rank - axis] = 1;
  return like;
}

// `positions` broadcast over the axes of x before the heads, and repeated over the others.
Tensor spread_over(Tensor like, const Tensor& positions) {
  require_dtype(positions, DType::int32);
  const auto tokens = like.sizes().first(like.rank - head_axis);
  const int missing = like.rank - head_axis - positions.rank;
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
  require(missing >= 0 && std::ranges::equal(positions.sizes(), tokens.subspan(missing), fits),
          "positions has shape ", positions.sizes(), ", which does not broadcast to x's tokens ",
          tokens);
  like.stride.fill(0);
  std::copy_n(positions.stride.begin(), positions.rank, like.stride.begin() + missing);
  return like;
}

// Of `positions`, which has at most two axes. GPU kernels check the values themselves.
void check_values(const Tensor& positions, int64_t rows) {
  const auto* values = reinterpret_cast<const int32_t*>(positions.data);
  const auto size = [&](int axis) { return axis < positions.rank ? positions.shape[axis] : 1; };
  for (int64_t outer = 0; outer < size(0); ++outer) {
    for (int64_t inner = 0; inner < size(1); ++inner) {
      const int32_t value = values[outer * positions.stride[0] + inner * positions.stride[1]];
      require(value >= 0 && value < rows, "positions holds ", value, ", but cos has ", rows,
              " rows");
    }
  }
}

// `count` channels from `first` on, `step` apart.
Tensor channels_of(Tensor tensor, int64_t first, int64_t count, int step = 1) {
  const int axis = tensor.rank - channel_axis;
  if (tensor.data != nullptr) tensor.data += first * tensor.stride[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = count;
  tensor.stride[axis] *= step;
  return tensor;
}

Rest rest_of(const Tensor& out, const Tensor& x, int64_t first) {
  const int64_t count = x.shape[x.rank - channel_axis] - first;
  if (count == 0 || (x.data != nullptr && is_same_view(out, x))) return {};
  const Tensor to = channels_of(out, first, count);
  const Tensor from = channels_of(x, first, count);
  return {to.data, from.data, merge_axes(std::array{&to, &from}, LastAxis::is_row)};
}

Table table_of(const Tensor& table) { return {table.data, table.stride[0], table.stride[1]}; }

Problem validate(const treadle_rope_args& args, const TensorReader& reader) {
  const Tensor x = reader.required(args.x, "x");
  const Tensor cos = reader.required(args.cos, "cos");
  const Tensor sin = reader.required(args.sin, "sin");
  const Tensor positions = reader.optional(args.positions, "positions");
  require_float(x);
  require(x.rank == 3 || x.rank == 4, "x has shape ", x.sizes(),
          ", but must be [batch, tokens, heads, head size] or [tokens, heads, head size]");
  check_tables(cos, sin, x);
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");

  const Tensor out = reader.required(args.out, "out");
  require_same_dtype(out, x);
  require_shape(out, x.sizes());
  if (!reader.planning()) {
    const Tensor absent;
    require_no_overlap(out, {is_same_view(out, x) ? &absent : &x, &cos, &sin, &positions});
  }

  const int64_t rows = cos.shape[0];
  const int64_t pairs = cos.shape[1];
  const bool interleaved = args.interleaved != 0;
  const Tensor to = channels_of(out, 0, pairs, interleaved ? 2 : 1);
  const Tensor from = channels_of(x, 0, pairs, interleaved ? 2 : 1);
  const Tensor token = positions ? spread_over(from, positions) : counter(from, token_axis);
  const Tensor pair = counter(from, channel_axis);
  if (!positions) {
    const int64_t tokens = x.shape[x.rank - token_axis];
    require(tokens <= rows, "x has ", tokens, " tokens, but cos has only ", rows, " rows");
  } else if (!reader.planning() && !reader.device().is_gpu()) {
    check_values(positions, rows);
  }

  const int64_t gap = interleaved ? 1 : pairs;
  return {
      .dtype = x.dtype,
      .interleaved = interleaved,
      .out = out.data,
      .x = x.data,
      .pairs = merge_axes(std::array{&to, &from, &token, &pair}, LastAxis::is_row),
      .partner = {gap * out.stride[x.rank - channel_axis], gap * x.stride[x.rank - channel_axis]},
      .angles = {.dtype = cos.dtype,
                 .cos = table_of(cos),
                 .sin = table_of(sin),
                 .rows = rows,
                 .positions = reinterpret_cast<const int32_t*>(positions.data)},
      .rest = rest_of(out, x, 2 * pairs)};
}

constexpr Operation<treadle_rope_args, Problem> operation{
    .name = "rope", .defaults = {}, .validate = validate, .kernels = kernels};

}  // namespace
}  // namespace treadle::rope

void treadle_rope_args_init(treadle_rope_args* args, size_t struct_size) {
  treadle::rope::operation.init(args, struct_size);
}

treadle_status treadle_rope_plan(treadle_context* context, const treadle_rope_args* args,
                                 treadle_plan* plan) {
  return treadle::rope::operation.plan(context, args, plan);
}

treadle_status treadle_rope(treadle_context* context, const treadle_rope_args* args,
                            const treadle_launch* launch) {
  return treadle::rope::operation.run(context, args, launch);
}
