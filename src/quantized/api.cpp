// `linear` and `gated_linear` on quantized weights, and the C entry points of `dequantize`.
#include "quantized/api.h"

#include <array>
#include <bit>

#include "core/gating.h"
#include "core/overlap.h"
#include "quantized/kernels.h"
#include "quantized/weight.h"

namespace treadle::quantized {
namespace {

constexpr WeightNames weight_names{"weight", "weight.blocks", "weight.trellis", "weight.suh",
                                   "weight.svh"};
constexpr WeightNames gate_names{"w_gate", "w_gate.blocks", "w_gate.trellis", "w_gate.suh",
                                 "w_gate.svh"};
constexpr WeightNames up_names{"w_up", "w_up.blocks", "w_up.trellis", "w_up.suh", "w_up.svh"};

// The last axis, as one row.
Matrix row_of(const Tensor& tensor) {
  return {tensor.data, tensor.dtype, 0, tensor ? tensor.stride[tensor.rank - 1] : 0};
}

// The offset of the batch's least aligned matrix, which is the first or one step from it.
int64_t least_aligned(const Matrix& first, const matmul::Batch& batch,
                      int64_t matmul::Offsets::*tensor) {
  const auto alignment = [&](int64_t offset) {
    return std::countr_zero(reinterpret_cast<uintptr_t>(first.data) +
                            offset * size_of(first.dtype));
  };
  int64_t least = 0;
  for (const matmul::Axis& axis : std::span(batch.axes).first(batch.rank)) {
    if (alignment(axis.stride.*tensor) < alignment(least)) least = axis.stride.*tensor;
  }
  return least;
}

// Makes rows of as many leading axes as one stride can walk, and a batch of the rest.
void fold_rows(const Tensor& x, const Tensor& out, Problem& problem) {
  // Only a product that is not gated would also gain columns.
  matmul::Problem folded{
      .first = {.rows = 1, .a = problem.x, .out = problem.out, .is_gated = true}};
  for (int axis = 0; axis < x.rank - 1; ++axis) {
    folded.batch.push({x.shape[axis], {.a = x.stride[axis], .out = out.stride[axis]}});
  }
  folded.fold();
  problem.rows = folded.first.rows;
  problem.batch = folded.batch;
  problem.shown = {.a = least_aligned(problem.x, folded.batch, &matmul::Offsets::a),
                   .out = least_aligned(problem.out, folded.batch, &matmul::Offsets::out)};
  problem.x = folded.first.a.shifted(problem.shown.a);
  problem.out = folded.first.out.shifted(problem.shown.out);
}

void run_each(const Kernel<Problem>& kernel, const Problem& problem, const Launch& launch) {
  Problem one = problem;
  for (int64_t index = 0; index < problem.batch.count(); ++index) {
    const matmul::Offsets start = problem.batch.offsets(index);
    one.x = problem.x.shifted(start.a - problem.shown.a);
    one.out = problem.out.shifted(start.out - problem.shown.out);
    kernel.run(one, launch);
  }
}

// What both operations have in common.
Problem problem_of(const Tensor& x, const Weight& weight, const char* name, const Tensor& out,
                   int32_t precision) {
  require(x.rank >= 1, "x has shape ", x.sizes(), ", but must be [..., K]");
  const int64_t depth = x.sizes().back();
  const bool may_be_padded = weight.format == Format::exl3 && depth < weight.depth &&
                             depth > weight.depth - exl3::rotation &&
                             weight.depth == weight.padded_depth();
  require(depth == weight.depth, name, " has ", weight.depth, " input features, but x has ", depth,
          may_be_padded ? "; a padded EXL3 weight must be given its shape before padding" : "");
  require_float(x);
  if (out.dtype != x.dtype && out.dtype != DType::float32) {
    fail(TREADLE_INVALID_DTYPE, "out is ", out.dtype, ", but must be ", x.dtype,
         x.dtype == DType::float32 ? " as x is" : " as x is, or float32");
  }
  auto out_shape = x.shape;
  out_shape[x.rank - 1] = weight.columns;
  require_shape(out, std::span(out_shape).first(x.rank));
  require(precision >= TREADLE_PRECISION_EXACT && precision <= TREADLE_PRECISION_NARROW,
          "precision is ", precision, ", but must be a TREADLE_PRECISION constant");

  const bool allows_tf32 = precision == TREADLE_PRECISION_TF32 && x.dtype == DType::float32;
  Problem problem{.columns = weight.columns,
                  .depth = weight.depth,
                  .x = row_of(x),
                  .weight = weight,
                  .out = row_of(out),
                  .precision = allows_tf32 ? Precision::tf32 : Precision::exact};
  if (out.elements() > 0) fold_rows(x, out, problem);
  return problem;
}

Problem validate_linear(const treadle_linear_args& args, const TensorReader& reader) {
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");
  require(args.weight == nullptr, "weight and quantized_weight are both given");
  const Tensor x = reader.required(args.x, "x");
  const CheckedWeight weight = read_weight(args.quantized_weight, weight_names, reader);
  const Tensor bias = reader.optional(args.bias, "bias");
  const Tensor out = reader.required(args.out, "out");
  Problem problem = problem_of(x, weight.weight, "weight", out, args.precision);
  if (bias) {
    require_float(bias);
    require_shape(bias, std::array{problem.columns});
    problem.epilogue = {.bias = row_of(bias), .has_bias = true};
  }
  if (!reader.planning()) {
    require_no_overlap(out, {&x, &bias});
    weight.require_apart_from(out);
  }
  return problem;
}

Problem validate_gated_linear(const treadle_gated_linear_args& args, const TensorReader& reader) {
  require(args.w_gate == nullptr && args.w_up == nullptr && args.quantized_gate != nullptr &&
              args.quantized_up != nullptr,
          "quantized_gate and quantized_up must both be given, and then neither w_gate nor w_up");
  const Tensor x = reader.required(args.x, "x");
  const CheckedWeight gate = read_weight(args.quantized_gate, gate_names, reader);
  const CheckedWeight up = read_weight(args.quantized_up, up_names, reader);
  const Tensor out = reader.required(args.out, "out");
  if (up.weight.format != gate.weight.format) {
    fail(TREADLE_INVALID_DTYPE, "w_gate and w_up must both be GGUF weights, or both EXL3");
  }
  const std::array shape{gate.weight.columns, gate.weight.depth};
  const std::array up_shape{up.weight.columns, up.weight.depth};
  require(up_shape == shape, "w_up has shape ", std::span<const int64_t>(up_shape),
          ", but must have ", std::span<const int64_t>(shape));

  Problem problem = problem_of(x, gate.weight, "w_gate", out, args.precision);
  problem.up = up.weight;
  problem.is_gated = true;
  problem.epilogue = {.has_activation = true,
                      .gating = read_gating(args.activation, args.alpha, args.limit)};
  if (!reader.planning()) {
    require_no_overlap(out, {&x});
    gate.require_apart_from(out);
    up.require_apart_from(out);
  }
  return problem;
}

dequantize::Problem validate_dequantize(const treadle_dequantize_args& args,
                                        const TensorReader& reader) {
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");
  const CheckedWeight checked = read_weight(args.weight, weight_names, reader);
  const Weight& weight = checked.weight;
  const bool is_rotated = args.rotated != 0;
  require(!is_rotated || weight.format == Format::exl3,
          "rotated is set, but only an EXL3 weight has a rotated form");
  const Tensor out = reader.required(args.out, "out");
  require_float(out);
  require_shape(out, is_rotated ? std::array{weight.padded_columns(), weight.padded_depth()}
                                : std::array{weight.columns, weight.depth});
  if (!reader.planning()) checked.require_apart_from(out);
  return {weight, {out.data, out.dtype, out.stride[0], out.stride[1]}, is_rotated};
}

constexpr Operation<treadle_dequantize_args, dequantize::Problem> dequantization{
    .name = "dequantize", .validate = validate_dequantize, .kernels = dequantize::kernels};

}  // namespace

// The quantized weights are their structs' last fields, so these two need no defaults.
constinit const Operation<treadle_linear_args, Problem> linear{
    .name = "linear", .validate = validate_linear, .kernels = kernels, .drive = run_each};

constinit const Operation<treadle_gated_linear_args, Problem> gated_linear{
    .name = "gated_linear",
    .validate = validate_gated_linear,
    .kernels = kernels,
    .drive = run_each};

}  // namespace treadle::quantized

void treadle_dequantize_args_init(treadle_dequantize_args* args, size_t struct_size) {
  treadle::quantized::dequantization.init(args, struct_size);
}

treadle_status treadle_dequantize_plan(treadle_context* context,
                                       const treadle_dequantize_args* args, treadle_plan* plan) {
  return treadle::quantized::dequantization.plan(context, args, plan);
}

treadle_status treadle_dequantize(treadle_context* context, const treadle_dequantize_args* args,
                                  const treadle_launch* launch) {
  return treadle::quantized::dequantization.run(context, args, launch);
}
