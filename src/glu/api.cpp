// The C entry points of `glu` and `gated`, and the checks that every caller and back end shares.
#include "core/gating.h"
#include "core/operation.h"
#include "core/overlap.h"
#include "glu/kernels.h"

namespace treadle::glu {
namespace {

Problem problem_of(const Tensor& gate, const Tensor& value, const Tensor& out, Gating gating) {
  require_same_dtype(out, gate);
  require_shape(out, gate.sizes());
  return {.dtype = gate.dtype,
          .gating = gating,
          .out = out.data,
          .gate = gate.data,
          .value = value.data,
          .loops = merge_axes(std::array{&out, &gate, &value}, LastAxis::anywhere)};
}

int axis_of(const Tensor& x, int64_t dim) {
  if (dim < -x.rank || dim >= x.rank) {
    fail(TREADLE_INVALID_AXIS, "dim is ", dim, ", but x of shape ", x.sizes(), " has no such axis");
  }
  return static_cast<int>(dim < 0 ? dim + x.rank : dim);
}

// Half 0 or half 1 of an axis: its two ends, or its even and its odd entries.
Tensor half_of(Tensor x, int axis, int half, bool interleaved) {
  x.shape[axis] /= 2;
  const int64_t start = half * (interleaved ? 1 : x.shape[axis]);
  if (x.data != nullptr) x.data += start * x.stride[axis] * size_of(x.dtype);
  if (interleaved) x.stride[axis] *= 2;
  return x;
}

Problem validate_glu(const treadle_glu_args& args, const TensorReader& reader) {
  const Tensor x = reader.required(args.x, "x");
  require_float(x);
  const int axis = axis_of(x, args.dim);
  require(x.shape[axis] % 2 == 0, "x has shape ", x.sizes(), ", but axis ", args.dim,
          " must have an even size to be cut in two, and ", x.shape[axis], " is odd");
  require(args.gate >= TREADLE_GATE_SECOND && args.gate <= TREADLE_GATE_EVEN, "gate is ", args.gate,
          ", but must be a TREADLE_GATE constant");

  const Tensor out = reader.required(args.out, "out");
  const int gate_half = args.gate == TREADLE_GATE_SECOND ? 1 : 0;
  const bool interleaved = args.gate == TREADLE_GATE_EVEN;
  const Problem problem = problem_of(half_of(x, axis, gate_half, interleaved),
                                     half_of(x, axis, 1 - gate_half, interleaved), out,
                                     read_gating(args.activation, args.alpha, args.limit));
  if (!reader.planning()) require_no_overlap(out, {&x});
  return problem;
}

Problem validate_gated(const treadle_gated_args& args, const TensorReader& reader) {
  const Tensor gate = reader.required(args.gate, "gate");
  const Tensor value = reader.required(args.value, "value");
  require_float(gate);
  require_same_dtype(value, gate);
  require_shape(value, gate.sizes());
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");

  const Tensor out = reader.required(args.out, "out");
  const Problem problem =
      problem_of(gate, value, out, read_gating(args.activation, args.alpha, args.limit));
  if (!reader.planning()) {
    const Tensor absent;
    require_no_overlap(out, {is_same_view(out, gate) ? &absent : &gate,
                             is_same_view(out, value) ? &absent : &value});
  }
  return problem;
}

constexpr Operation<treadle_glu_args, Problem> glu_operation{
    .name = "glu",
    .defaults = {.dim = -1,
                 .activation = TREADLE_ACTIVATION_SIGMOID,
                 .gate = TREADLE_GATE_SECOND,
                 .alpha = default_gating_alpha,
                 .limit = default_gating_limit},
    .validate = validate_glu,
    .kernels = kernels};

constexpr Operation<treadle_gated_args, Problem> gated_operation{
    .name = "gated",
    .defaults = {.activation = TREADLE_ACTIVATION_SILU,
                 .alpha = default_gating_alpha,
                 .limit = default_gating_limit},
    .validate = validate_gated,
    .kernels = kernels};

}  // namespace
}  // namespace treadle::glu

void treadle_glu_args_init(treadle_glu_args* args, size_t struct_size) {
  treadle::glu::glu_operation.init(args, struct_size);
}

treadle_status treadle_glu_plan(treadle_context* context, const treadle_glu_args* args,
                                treadle_plan* plan) {
  return treadle::glu::glu_operation.plan(context, args, plan);
}

treadle_status treadle_glu(treadle_context* context, const treadle_glu_args* args,
                           const treadle_launch* launch) {
  return treadle::glu::glu_operation.run(context, args, launch);
}

void treadle_gated_args_init(treadle_gated_args* args, size_t struct_size) {
  treadle::glu::gated_operation.init(args, struct_size);
}

treadle_status treadle_gated_plan(treadle_context* context, const treadle_gated_args* args,
                                  treadle_plan* plan) {
  return treadle::glu::gated_operation.plan(context, args, plan);
}

treadle_status treadle_gated(treadle_context* context, const treadle_gated_args* args,
                             const treadle_launch* launch) {
  return treadle::glu::gated_operation.run(context, args, launch);
}
