// The C entry points of `matmul` and `linear`, and the checks that every caller and back end
// shares.
#include <algorithm>
#include <array>

#include "core/operation.h"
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
  if (b.dtype != a.dtype) {
    fail(TREADLE_INVALID_DTYPE, b.name, " is ", b.dtype, ", but ", a.name, " is ", a.dtype,
         ": operands of mixed dtypes are not supported");
  }
  if (bias) require_float(bias);
  if (out.dtype != a.dtype && out.dtype != DType::float32) {
    fail(TREADLE_INVALID_DTYPE, "out is ", out.dtype, ", but must be ", a.dtype, " as ", a.name,
         a.dtype == DType::float32 ? " is" : " is, or float32");
  }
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

// For a [..., M, K] and b [..., K, N] that agree on K.
Problem problem_of(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& out,
                   int out_rank, const TensorReader& reader) {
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
  if (!reader.planning()) require_no_overlap(out, {&a, &b, &bias});

  const bool is_empty = out.elements() == 0;
  Problem problem{
      .first = {.rows = is_empty ? 0 : rows,
                .columns = columns,
                .depth = size(a, column_axis),
                .a = matrix_of(a),
                .b = matrix_of(b),
                .out = matrix_of(out),
                .epilogue = {.bias = matrix_of(bias), .has_bias = static_cast<bool>(bias)}}};
  if (is_empty) return problem;
  for (int axis = out_rank; axis > row_axis; --axis) {
    problem.batch.push_runs(size(a, axis), size(b, axis),
                            {stride(a, axis), stride(b, axis), stride(out, axis)});
  }
  problem.fold();
  return problem;
}

Problem validate_matmul(const treadle_matmul_args& args, const TensorReader& reader) {
  const Tensor a = reader.required(args.a, "a");
  const Tensor b = reader.required(args.b, "b");
  require_form(a, a.rank >= 2, "[..., M, K]");
  require_form(b, b.rank >= 2, "[..., K, N]");
  require(size(b, row_axis) == size(a, column_axis), "b has ", size(b, row_axis),
          " rows, but a has ", size(a, column_axis), " columns");
  const Tensor bias = reader.optional(args.bias, "bias");
  const Tensor out = reader.required(args.out, "out");
  return problem_of(a, b, bias, out, std::max(a.rank, b.rank), reader);
}

Problem validate_linear(const treadle_linear_args& args, const TensorReader& reader) {
  const Tensor x = reader.required(args.x, "x");
  Tensor weight = reader.required(args.weight, "weight");
  require_form(x, x.rank >= 1, "[..., K]");
  require_form(weight, weight.rank == 2, "[N, K]");
  require(size(weight, column_axis) == size(x, column_axis), "weight has ",
          size(weight, column_axis), " input features, but x has ", size(x, column_axis));
  std::swap(weight.shape[0], weight.shape[1]);
  std::swap(weight.stride[0], weight.stride[1]);
  const Tensor bias = reader.optional(args.bias, "bias");
  const Tensor out = reader.required(args.out, "out");
  return problem_of(x, weight, bias, out, x.rank, reader);
}

constexpr Operation<treadle_matmul_args, Problem> matmul{
    .name = "matmul", .defaults = {}, .validate = validate_matmul, .kernels = kernels};

constexpr Operation<treadle_linear_args, Problem> linear{
    .name = "linear", .defaults = {}, .validate = validate_linear, .kernels = kernels};

}  // namespace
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

void treadle_linear_args_init(treadle_linear_args* args, size_t struct_size) {
  treadle::matmul::linear.init(args, struct_size);
}

treadle_status treadle_linear_plan(treadle_context* context, const treadle_linear_args* args,
                                   treadle_plan* plan) {
  return treadle::matmul::linear.plan(context, args, plan);
}

treadle_status treadle_linear(treadle_context* context, const treadle_linear_args* args,
                              const treadle_launch* launch) {
  return treadle::matmul::linear.run(context, args, launch);
}
