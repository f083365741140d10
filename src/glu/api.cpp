// The C entry points of `glu`, `gated` and their backward passes, and the checks that they share.
#include "core/gating.h"
#include "core/like.h"
#include "core/operation.h"
#include "core/overlap.h"
#include "glu/backward/kernels.h"
#include "glu/kernels.h"

namespace treadle::glu {
namespace {

Problem problem_of(const Tensor& gate, const Tensor& value, const Tensor& out, Gating gating) {
  require_like(out, gate);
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

// The gates and the values of x, or of its gradient.
std::array<Tensor, 2> halves_of(const Tensor& x, const treadle_glu_args& args) {
  require_float(x);
  const int axis = axis_of(x, args.dim);
  require(x.shape[axis] % 2 == 0, "x has shape ", x.sizes(), ", but axis ", args.dim,
          " must have an even size to be cut in two, and ", x.shape[axis], " is odd");
  require(args.gate >= TREADLE_GATE_SECOND && args.gate <= TREADLE_GATE_EVEN, "gate is ", args.gate,
          ", but must be a TREADLE_GATE constant");
  const int gate_half = args.gate == TREADLE_GATE_SECOND ? 1 : 0;
  const bool interleaved = args.gate == TREADLE_GATE_EVEN;
  return {half_of(x, axis, gate_half, interleaved), half_of(x, axis, 1 - gate_half, interleaved)};
}

Problem validate_glu(const treadle_glu_args& args, const TensorReader& reader) {
  const Tensor x = reader.required(args.x, "x");
  const auto [gate, value] = halves_of(x, args);
  const Tensor out = reader.required(args.out, "out");
  const Problem problem =
      problem_of(gate, value, out, read_gating(args.activation, args.alpha, args.limit));
  if (!reader.planning()) require_no_overlap(out, {&x});
  return problem;
}

void check_gated(const treadle_gated_args& args, const Tensor& gate, const Tensor& value) {
  require_float(gate);
  if (value) require_like(value, gate);
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");
}

Problem validate_gated(const treadle_gated_args& args, const TensorReader& reader) {
  const Tensor gate = reader.required(args.gate, "gate");
  const Tensor value = reader.required(args.value, "value");
  check_gated(args, gate, value);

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

// ---- Backward ----------------------------------------------------------------------------------

// `value` and `d_value` may both be absent.
backward::Problem backward_problem_of(const Tensor& d_out, const Tensor& gate, const Tensor& value,
                                      const Tensor& d_gate, const Tensor& d_value, Gating gating) {
  require_like(d_out, gate);
  const Tensor& second = value ? value : gate;
  const Tensor& d_second = value ? d_value : d_gate;
  return {.dtype = gate.dtype,
          .gating = gating,
          .has_value = static_cast<bool>(value),
          .arrays = {d_gate.data, d_second.data, d_out.data, gate.data, second.data},
          .loops = merge_axes(std::array{&d_gate, &d_second, &d_out, &gate, &second},
                              LastAxis::anywhere)};
}

backward::Problem validate_glu_backward(const treadle_glu_backward_args& args,
                                        const TensorReader& reader) {
  const Tensor d_out = reader.required(args.d_out, "d_out");
  const auto forward = read_struct(args.forward, "forward", glu_operation.defaults);
  const Tensor x = reader.required(forward.x, "x");
  const auto [gate, value] = halves_of(x, forward);
  const Tensor dx = reader.required(args.dx, "dx");
  require_like(dx, x);
  const auto [d_gate, d_value] = halves_of(dx, forward);
  if (!reader.planning()) require_no_overlap(dx, {&d_out, &x});
  return backward_problem_of(d_out, gate, value, d_gate, d_value,
                             read_gating(forward.activation, forward.alpha, forward.limit));
}

backward::Problem validate_gated_backward(const treadle_gated_backward_args& args,
                                          const TensorReader& reader) {
  const Tensor d_out = reader.required(args.d_out, "d_out");
  const auto forward = read_struct(args.forward, "forward", gated_operation.defaults);
  const Tensor gate = reader.required(forward.gate, "gate");
  const Tensor value = reader.optional(forward.value, "value");
  check_gated(forward, gate, value);
  const Gating gating = read_gating(forward.activation, forward.alpha, forward.limit);
  require(value || gating.activation != Activation::swiglu_oai, "swiglu_oai needs a value");
  require(value || args.d_value == nullptr, "d_value is asked for, but its input is not given");

  const Tensor d_gate = reader.required(args.d_gate, "d_gate");
  const Tensor d_value = value ? reader.required(args.d_value, "d_value") : Tensor{};
  require_like(d_gate, gate);
  if (value) require_like(d_value, value);
  if (!reader.planning()) {
    require_no_overlap(d_gate, {&d_out, &gate, &value});
    require_no_overlap(d_value, {&d_out, &gate, &value, &d_gate});
  }
  return backward_problem_of(d_out, gate, value, d_gate, d_value, gating);
}

constexpr Operation<treadle_glu_backward_args, backward::Problem> glu_backward_operation{
    .name = "glu_backward",
    .defaults = {},
    .validate = validate_glu_backward,
    .kernels = backward::kernels};

constexpr Operation<treadle_gated_backward_args, backward::Problem> gated_backward_operation{
    .name = "gated_backward",
    .defaults = {},
    .validate = validate_gated_backward,
    .kernels = backward::kernels};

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

void treadle_glu_backward_args_init(treadle_glu_backward_args* args, size_t struct_size) {
  treadle::glu::glu_backward_operation.init(args, struct_size);
}

treadle_status treadle_glu_backward_plan(treadle_context* context,
                                         const treadle_glu_backward_args* args,
                                         treadle_plan* plan) {
  return treadle::glu::glu_backward_operation.plan(context, args, plan);
}

treadle_status treadle_glu_backward(treadle_context* context, const treadle_glu_backward_args* args,
                                    const treadle_launch* launch) {
  return treadle::glu::glu_backward_operation.run(context, args, launch);
}

void treadle_gated_backward_args_init(treadle_gated_backward_args* args, size_t struct_size) {
  treadle::glu::gated_backward_operation.init(args, struct_size);
}

treadle_status treadle_gated_backward_plan(treadle_context* context,
                                           const treadle_gated_backward_args* args,
                                           treadle_plan* plan) {
  return treadle::glu::gated_backward_operation.plan(context, args, plan);
}

treadle_status treadle_gated_backward(treadle_context* context,
                                      const treadle_gated_backward_args* args,
                                      const treadle_launch* launch) {
  return treadle::glu::gated_backward_operation.run(context, args, launch);
}
