// The C entry points of `rms_norm` and `rms_norm_backward`, and the checks that they share.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/like.h"
#include "core/operation.h"
#include "core/overlap.h"
#include "norm/backward/kernels.h"
#include "norm/kernels.h"

namespace treadle::norm {
namespace {

void check_options(const treadle_rms_norm_args& args) {
  constexpr double largest = std::numeric_limits<float>::max();
  require(args.eps >= 0 && args.eps <= largest, "eps is ", args.eps,
          ", but must be zero or more, and within float32's range");
  require(std::abs(args.weight_offset) <= largest, "weight_offset is ", args.weight_offset,
          ", but must be within float32's range");
}

void check_residual(const Tensor& residual, const Tensor& x) {
  if (residual.dtype != x.dtype && residual.dtype != DType::float32) {
    fail(TREADLE_INVALID_DTYPE, residual.name, " is ", residual.dtype, ", but must be ", x.dtype,
         " as ", x.name, x.dtype == DType::float32 ? " is" : " is, or float32");
  }
  require_shape(residual, x.sizes());
}

void check_rows(const Tensor& x, const Tensor& weight) {
  require_float(x);
  require(x.rank >= 1, x.name, " has shape [], but must have an axis to normalise");
  require_float(weight);
  require_shape(weight, x.sizes().last(1));
}

Weight weight_of(const Tensor& weight, const treadle_rms_norm_args& args) {
  return {.data = weight.data,
          .stride = weight.shape[0] > 1 ? weight.stride[0] : 1,
          .dtype = weight.dtype,
          .offset = static_cast<float>(args.weight_offset)};
}

Scaling scaling_of(const Tensor& weight, const treadle_rms_norm_args& args) {
  return {.inverse_columns = 1 / static_cast<float>(std::max<int64_t>(weight.shape[0], 1)),
          .eps = static_cast<float>(args.eps)};
}

Problem validate(const treadle_rms_norm_args& args, const TensorReader& reader) {
  const Tensor x = reader.required(args.x, "x");
  const Tensor weight = reader.required(args.weight, "weight");
  const Tensor residual = reader.optional(args.residual, "residual");
  const Tensor out = reader.required(args.out, "out");
  check_rows(x, weight);
  if (residual) check_residual(residual, x);
  require_like(out, x);
  check_options(args);
  if (!reader.planning()) {
    const Tensor absent;
    require_no_overlap(out, {is_same_view(out, x) ? &absent : &x, &weight, &residual});
    if (residual) require_no_overlap(residual, {&x, &weight});
  }

  const Tensor& normalised = residual ? residual : x;
  return {.dtype = x.dtype,
          .residual_dtype = normalised.dtype,
          .has_residual = static_cast<bool>(residual),
          .out = out.data,
          .x = x.data,
          .residual = residual.data,
          .weight = weight_of(weight, args),
          .scaling = scaling_of(weight, args),
          .loops = merge_axes(std::array{&out, &x, &normalised}, LastAxis::is_row)};
}

constexpr Operation<treadle_rms_norm_args, Problem> operation{
    .name = "rms_norm", .defaults = {.eps = 1e-6}, .validate = validate, .kernels = kernels};

// ---- Backward ----------------------------------------------------------------------------------

backward::Problem validate_backward(const treadle_rms_norm_backward_args& args,
                                    const TensorReader& reader) {
  const Tensor d_out = reader.required(args.d_out, "d_out");
  const auto forward = read_struct(args.forward, "forward", operation.defaults);
  const Tensor x = forward.residual != nullptr ? reader.required(forward.residual, "residual")
                                               : reader.required(forward.x, "x");
  const Tensor weight = reader.required(forward.weight, "weight");
  const Tensor d_residual = reader.optional(args.d_residual, "d_residual");
  const Tensor dx = reader.required(args.dx, "dx");
  const Tensor d_weight = reader.optional(args.d_weight, "d_weight");
  check_rows(x, weight);
  require_float(d_out);
  require_shape(d_out, x.sizes());
  check_residual(x, d_out);
  if (d_residual) require_like(d_residual, x);
  require_like(dx, x);
  if (d_weight) {
    require_dtype(d_weight, DType::float32);
    require_shape(d_weight, weight.sizes());
  }
  check_options(forward);
  if (!reader.planning()) {
    require_no_overlap(dx, {&d_out, &x, &weight, &d_residual});
    require_no_overlap(d_weight, {&d_out, &x, &weight, &d_residual, &dx});
  }

  const Tensor& bypass = d_residual ? d_residual : x;
  return {.dtype = x.dtype,
          .d_out_dtype = d_out.dtype,
          .has_d_residual = static_cast<bool>(d_residual),
          .has_d_weight = static_cast<bool>(d_weight),
          .dx = dx.data,
          .x = x.data,
          .d_out = d_out.data,
          .d_residual = bypass.data,
          .d_weight = reinterpret_cast<float*>(d_weight.data),
          .d_weight_stride = d_weight.stride[0],
          .weight = weight_of(weight, forward),
          .scaling = scaling_of(weight, forward),
          .loops = merge_axes(std::array{&dx, &x, &d_out, &bypass}, LastAxis::is_row)};
}

constexpr Operation<treadle_rms_norm_backward_args, backward::Problem> backward_operation{
    .name = "rms_norm_backward",
    .defaults = {},
    .validate = validate_backward,
    .kernels = backward::kernels};

}  // namespace
}  // namespace treadle::norm

void treadle_rms_norm_args_init(treadle_rms_norm_args* args, size_t struct_size) {
  treadle::norm::operation.init(args, struct_size);
}

treadle_status treadle_rms_norm_plan(treadle_context* context, const treadle_rms_norm_args* args,
                                     treadle_plan* plan) {
  return treadle::norm::operation.plan(context, args, plan);
}

treadle_status treadle_rms_norm(treadle_context* context, const treadle_rms_norm_args* args,
                                const treadle_launch* launch) {
  return treadle::norm::operation.run(context, args, launch);
}

void treadle_rms_norm_backward_args_init(treadle_rms_norm_backward_args* args, size_t struct_size) {
  treadle::norm::backward_operation.init(args, struct_size);
}

treadle_status treadle_rms_norm_backward_plan(treadle_context* context,
                                              const treadle_rms_norm_backward_args* args,
                                              treadle_plan* plan) {
  return treadle::norm::backward_operation.plan(context, args, plan);
}

treadle_status treadle_rms_norm_backward(treadle_context* context,
                                         const treadle_rms_norm_backward_args* args,
                                         const treadle_launch* launch) {
  return treadle::norm::backward_operation.run(context, args, launch);
}
