// `matmul`, and `linear` and `gated_linear` on dense weights: the checks that every caller and back
// end shares.
#include "matmul/api.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/gating.h"
#include "core/overlap.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

// Axes are counted from the last, which is how shapes are aligned. Missing ones have size 1.
constexpr int column_axis = 1;
constexpr int row_axis = 2;

int64_t size(const Tensor& tensor, int axis) {
  return axis <= tensor.rank ? tensor.shape[tensor.rank - axis] : 1;
}

int64_t stride(const Tensor& tensor, int axis) {
  return axis <= tensor.rank ? tensor.stride[tensor.rank - axis] : 0;
}

Matrix matrix_of(const Tensor& tensor) {
  return {tensor.data, tensor.dtype, stride(tensor, row_axis), stride(tensor, column_axis)};
}

void require_form(const Tensor& tensor, bool has_form, const char* form) {
  require(has_form, tensor.name, " has shape ", tensor.sizes(), ", but must be ", form);
}

void check_dtypes(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& out) {
  require_float(a);
  require_float(b);
  const Tensor& narrower = a.dtype == DType::float32 && b.dtype != a.dtype ? b : a;
  if (b.dtype != narrower.dtype && b.dtype != DType::float32) {
    fail(TREADLE_INVALID_DTYPE, b.name, " is ", b.dtype, ", but must be ", a.dtype, " as ", a.name,
         " is, or float32");
  }
  if (bias) require_float(bias);
  if (out.dtype != narrower.dtype && out.dtype != DType::float32) {
    fail(TREADLE_INVALID_DTYPE, "out is ", out.dtype, ", but must be ", narrower.dtype, " as ",
         narrower.name, narrower.dtype == DType::float32 ? " is" : " is, or float32");
  }
}

Precision precision_of(int32_t precision, DType a, DType b) {
  require(precision >= TREADLE_PRECISION_EXACT && precision <= TREADLE_PRECISION_NARROW,
          "precision is ", precision, ", but must be a TREADLE_PRECISION constant");
  const bool has_float32 = a == DType::float32 || b == DType::float32;
  if (precision == TREADLE_PRECISION_TF32 && has_float32) return Precision::tf32;
  return precision == TREADLE_PRECISION_NARROW && a != b ? Precision::narrow : Precision::exact;
}

float factor_of(double value, const char* name) {
  require(std::abs(value) <= std::numeric_limits<float>::max(), name, " is ", value,
          ", but must be within float32's range");
  return static_cast<float>(value);
}

// The size of the result on a batch axis.
int64_t batch_size(const Tensor& a, const Tensor& b, int axis) {
  const int64_t smaller = std::min(size(a, axis), size(b, axis));
  const int64_t larger = std::max(size(a, axis), size(b, axis));
  if (smaller == 0) return 0;
  require(larger % smaller == 0, "on batch axis ", -axis, ", a has size ", size(a, axis),
          " and b has size ", size(b, axis), ", but one must divide the other");
  return larger;
}

// What the three operations have in common. The operands agree on K.
struct Call {
  Tensor a;     // [..., M, K]
  Tensor b;     // [..., K, N]
  Tensor up;    // optional: as b
  Tensor bias;  // optional
  Tensor out;
  int out_rank = 0;
  int32_t precision = TREADLE_PRECISION_EXACT;
  Epilogue epilogue;  // without the bias
};

Problem problem_of(const Call& call, const TensorReader& reader) {
  const auto& [a, b, up, bias, out, out_rank, precision, epilogue] = call;
  check_dtypes(a, b, bias, out);
  const int64_t rows = size(a, row_axis);
  const int64_t columns = size(b, column_axis);
  std::array<int64_t, max_rank> out_shape{};
  for (int axis = out_rank; axis > row_axis; --axis) {
    out_shape[max_rank - axis] = batch_size(a, b, axis);
  }
  out_shape[max_rank - row_axis] = rows;
  out_shape[max_rank - column_axis] = columns;
  if (bias) require_shape(bias, std::array{columns});
  require_shape(out, std::span(out_shape).last(out_rank));
  if (!reader.planning()) require_no_overlap(out, {&a, &b, &up, &bias});

  const bool is_empty = out.elements() == 0;
  Problem problem{.first = {.rows = is_empty ? 0 : rows,
                            .columns = columns,
                            .depth = size(a, column_axis),
                            .a = matrix_of(a),
                            .b = matrix_of(b),
                            .up = matrix_of(up),
                            .out = matrix_of(out),
                            .is_gated = static_cast<bool>(up),
                            .precision = precision_of(precision, a.dtype, b.dtype),
                            .epilogue = epilogue}};
  problem.first.epilogue.bias = matrix_of(bias);
  problem.first.epilogue.has_bias = static_cast<bool>(bias);
  if (is_empty) return problem;
  for (int axis = out_rank; axis > row_axis; --axis) {
    problem.batch.push_runs(size(a, axis), size(b, axis),
                            {stride(a, axis), stride(b, axis), stride(out, axis)});
  }
  problem.fold();
  return problem;
}

Epilogue epilogue_of(const treadle_matmul_args& args) {
  require(args.activation != TREADLE_ACTIVATION_SWIGLU_OAI,
          "activation is swiglu_oai, which needs a value beside its gate: use gated_linear");
  const bool has_activation = args.activation != TREADLE_ACTIVATION_NONE;
  return {.alpha = factor_of(args.alpha, "alpha"),
          .beta = factor_of(args.beta, "beta"),
          .has_activation = has_activation,
          .gating = has_activation ? read_gating(args.activation) : Gating{}};
}

Problem validate_matmul(const treadle_matmul_args& args, const TensorReader& reader) {
  const Tensor a = reader.required(args.a, "a");
  const Tensor b = reader.required(args.b, "b");
  require_form(a, a.rank >= 2, "[..., M, K]");
  require_form(b, b.rank >= 2, "[..., K, N]");
  require(size(b, row_axis) == size(a, column_axis), "b has ", size(b, row_axis),
          " rows, but a has ", size(a, column_axis), " columns");
  return problem_of({.a = a,
                     .b = b,
                     .bias = reader.optional(args.bias, "bias"),
                     .out = reader.required(args.out, "out"),
                     .out_rank = std::max(a.rank, b.rank),
                     .precision = args.precision,
                     .epilogue = epilogue_of(args)},
                    reader);
}

// Checks a layer's [N, K] weight against its input, and gives its transpose.
Tensor operand_of(Tensor weight, const Tensor& x) {
  require_form(x, x.rank >= 1, "[..., K]");
  require_form(weight, weight.rank == 2, "[N, K]");
  require(size(weight, column_axis) == size(x, column_axis), weight.name, " has ",
          size(weight, column_axis), " input features, but x has ", size(x, column_axis));
  std::swap(weight.shape[0], weight.shape[1]);
  std::swap(weight.stride[0], weight.stride[1]);
  return weight;
}

Problem validate_linear(const treadle_linear_args& args, const TensorReader& reader) {
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");
  const Tensor x = reader.required(args.x, "x");
  return problem_of({.a = x,
                     .b = operand_of(reader.required(args.weight, "weight"), x),
                     .bias = reader.optional(args.bias, "bias"),
                     .out = reader.required(args.out, "out"),
                     .out_rank = x.rank,
                     .precision = args.precision},
                    reader);
}

Problem validate_gated_linear(const treadle_gated_linear_args& args, const TensorReader& reader) {
  const Tensor x = reader.required(args.x, "x");
  const Tensor w_gate = reader.required(args.w_gate, "w_gate");
  const Tensor w_up = reader.required(args.w_up, "w_up");
  const Tensor b = operand_of(w_gate, x);
  require_shape(w_up, w_gate.sizes());
  require_float(w_gate);
  require_same_dtype(w_up, w_gate);
  const Gating gating = read_gating(args.activation, args.alpha, args.limit);
  return problem_of({.a = x,
                     .b = b,
                     .up = operand_of(w_up, x),
                     .out = reader.required(args.out, "out"),
                     .out_rank = x.rank,
                     .precision = args.precision,
                     .epilogue = {.has_activation = true, .gating = gating}},
                    reader);
}

constexpr Operation<treadle_matmul_args, Problem> matmul{
    .name = "matmul", .defaults = {.alpha = 1}, .validate = validate_matmul, .kernels = kernels};

}  // namespace

constinit const Operation<treadle_linear_args, Problem> linear{
    .name = "linear", .defaults = {}, .validate = validate_linear, .kernels = kernels};

constinit const Operation<treadle_gated_linear_args, Problem> gated_linear{
    .name = "gated_linear",
    .defaults = {.activation = TREADLE_ACTIVATION_SILU,
                 .alpha = default_gating_alpha,
                 .limit = default_gating_limit},
    .validate = validate_gated_linear,
    .kernels = gated_kernels};

}  // namespace treadle::matmul

void treadle_matmul_args_init(treadle_matmul_args* args, size_t struct_size) {
  treadle::matmul::matmul.init(args, struct_size);
}

treadle_status treadle_matmul_plan(treadle_context* context, const treadle_matmul_args* args,
                                   treadle_plan* plan) {
  return treadle::matmul::matmul.plan(context, args, plan);
}

treadle_status treadle_matmul(treadle_context* context, const treadle_matmul_args* args,
                              const treadle_launch* launch) {
  return treadle::matmul::matmul.run(context, args, launch);
}
