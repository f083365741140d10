// The C entry points of `rms_norm`, and the checks that every caller and back end shares.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/operation.h"
#include "core/overlap.h"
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
    fail(TREADLE_INVALID_DTYPE, "residual is ", residual.dtype, ", but must be ", x.dtype,
         x.dtype == DType::float32 ? " as x is" : " as x is, or float32");
  }
  require_shape(residual, x.sizes());
}

Problem validate(const treadle_rms_norm_args& args, const TensorReader& reader) {
  const Tensor x = reader.required(args.x, "x");
  const Tensor weight = reader.required(args.weight, "weight");
  const Tensor residual = reader.optional(args.residual, "residual");
  const Tensor out = reader.required(args.out, "out");
  require_float(x);
  require(x.rank >= 1, "x has shape [], but must have an axis to normalise");
  require_float(weight);
  require_shape(weight, x.sizes().last(1));
  if (residual) check_residual(residual, x);
  require_same_dtype(out, x);
  require_shape(out, x.sizes());
  check_options(args);
  if (!reader.planning()) {
    const Tensor absent;
    require_no_overlap(out, {is_same_view(out, x) ? &absent : &x, &weight, &residual});
    if (residual) require_no_overlap(residual, {&x, &weight});
  }

  const Tensor& normalised = residual ? residual : x;
  const int64_t columns = weight.shape[0];
  return {.dtype = x.dtype,
          .residual_dtype = normalised.dtype,
          .has_residual = static_cast<bool>(residual),
          .out = out.data,
          .x = x.data,
          .residual = residual.data,
          .weight = {.data = weight.data,
                     .stride = columns > 1 ? weight.stride[0] : 1,
                     .dtype = weight.dtype,
                     .offset = static_cast<float>(args.weight_offset)},
          .scaling = {.inverse_columns = 1 / static_cast<float>(std::max<int64_t>(columns, 1)),
                      .eps = static_cast<float>(args.eps)},
          .loops = merge_axes(std::array{&out, &x, &normalised}, LastAxis::is_row)};
}

constexpr Operation<treadle_rms_norm_args, Problem> operation{
    .name = "rms_norm", .defaults = {.eps = 1e-6}, .validate = validate, .kernels = kernels};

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
