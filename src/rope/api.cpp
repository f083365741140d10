// The C entry points of `rope` and `rope_backward`, and the checks that they share.
#include <array>

#include "core/operation.h"
#include "core/overlap.h"
#include "rope/kernels.h"

namespace treadle::rope {
namespace {

// Has the shape of `like`, and as its offsets the indices along the last axis.
Tensor column_counter(Tensor like) {
  like.stride.fill(0);
  like.stride[like.rank - 1] = 1;
  return like;
}

// `count` channels from `first` on, `step` apart.
Tensor channels_of(Tensor tensor, int64_t first, int64_t count, int step = 1) {
  const int axis = tensor.rank - 1;
  if (tensor.data != nullptr) tensor.data += first * tensor.stride[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = count;
  tensor.stride[axis] *= step;
  return tensor;
}

Rest rest_of(const Tensor& out, const Tensor& x, int64_t first) {
  const int64_t count = x.shape[x.rank - 1] - first;
  if (count == 0 || (x.data != nullptr && is_same_view(out, x))) return {};
  const Tensor to = channels_of(out, first, count);
  const Tensor from = channels_of(x, first, count);
  return {to.data, from.data, merge_axes(std::array{&to, &from}, LastAxis::is_row)};
}

// Reads all of `args` but its own x and out.
Problem problem_of(const treadle_rope_args& args, const Tensor& x, const Tensor& out,
                   const TensorReader& reader) {
  const Tensor cos = reader.required(args.cos, "cos");
  const Tensor sin = reader.required(args.sin, "sin");
  const Tensor positions = reader.optional(args.positions, "positions");
  require_float(x);
  require(x.rank == 3 || x.rank == 4, x.name, " has shape ", x.sizes(),
          ", but must be [batch, tokens, heads, head size] or [tokens, heads, head size]");
  const Angles angles = read_angles(x, cos, sin, positions, reader);
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");

  require_same_dtype(out, x);
  require_shape(out, x.sizes());
  if (!reader.planning()) {
    const Tensor absent;
    require_no_overlap(out, {is_same_view(out, x) ? &absent : &x, &cos, &sin, &positions});
  }

  const int64_t pairs = cos.shape[1];
  const bool interleaved = args.interleaved != 0;
  const Tensor to = channels_of(out, 0, pairs, interleaved ? 2 : 1);
  const Tensor from = channels_of(x, 0, pairs, interleaved ? 2 : 1);
  const Tensor token = token_offsets(from, positions);
  const Tensor pair = column_counter(from);

  const int64_t gap = interleaved ? 1 : pairs;
  return {.dtype = x.dtype,
          .interleaved = interleaved,
          .out = out.data,
          .x = x.data,
          .pairs = merge_axes(std::array{&to, &from, &token, &pair}, LastAxis::is_row),
          .partner = {gap * out.stride[x.rank - 1], gap * x.stride[x.rank - 1]},
          .angles = angles,
          .rest = rest_of(out, x, 2 * pairs)};
}

Problem validate(const treadle_rope_args& args, const TensorReader& reader) {
  const Tensor x = reader.required(args.x, "x");
  return problem_of(args, x, reader.required(args.out, "out"), reader);
}

Problem validate_backward(const treadle_rope_backward_args& args, const TensorReader& reader) {
  const Tensor d_out = reader.required(args.d_out, "d_out");
  const Tensor dx = reader.required(args.dx, "dx");
  Problem problem = problem_of(read_struct(args.forward, "forward"), d_out, dx, reader);
  problem.reversed = true;
  return problem;
}

constexpr Operation<treadle_rope_args, Problem> operation{
    .name = "rope", .defaults = {}, .validate = validate, .kernels = kernels};

constexpr Operation<treadle_rope_backward_args, Problem> backward_operation{
    .name = "rope_backward", .defaults = {}, .validate = validate_backward, .kernels = kernels};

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

void treadle_rope_backward_args_init(treadle_rope_backward_args* args, size_t struct_size) {
  treadle::rope::backward_operation.init(args, struct_size);
}

treadle_status treadle_rope_backward_plan(treadle_context* context,
                                          const treadle_rope_backward_args* args,
                                          treadle_plan* plan) {
  return treadle::rope::backward_operation.plan(context, args, plan);
}

treadle_status treadle_rope_backward(treadle_context* context,
                                     const treadle_rope_backward_args* args,
                                     const treadle_launch* launch) {
  return treadle::rope::backward_operation.run(context, args, launch);
}
