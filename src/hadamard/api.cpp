// The C entry points of `hadamard`, `hadamard_pair` and `hadamard_quantize`, and the checks that
// every caller and back end shares.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/operation.h"
#include "core/overlap.h"
#include "hadamard/kernels.h"
#include "hadamard/signs.h"

namespace treadle::hadamard {
namespace {

// The tensors of one transform.
struct Tensors {
  Tensor x;
  Tensor pre;
  Tensor post;
  Tensor out;
  Tensor scales;

  int64_t length() const { return x.shape[x.rank - 1]; }
};

void check_inputs(const Tensors& tensors) {
  const Tensor& x = tensors.x;
  require_float(x);
  require(x.rank >= 1, x.name, " has shape [], but must have an axis to transform");
  for (const Tensor* factors : {&tensors.pre, &tensors.post}) {
    if (!*factors) continue;
    require_float(*factors);
    require_shape(*factors, x.sizes().last(1));
  }
}

void check_tensors(const Tensors& tensors) {
  check_inputs(tensors);
  require_same_dtype(tensors.out, tensors.x);
  require_shape(tensors.out, tensors.x.sizes());
}

// `other` is the other transform of a pair, or absent.
void check_overlap(const Tensors& own, const Tensors& other, const Tensor& base) {
  const Tensor absent;
  require_no_overlap(own.out, {is_same_view(own.out, own.x) ? &absent : &own.x, &own.pre, &own.post,
                               &base, &other.x, &other.pre, &other.post, &other.out});
}

bool is_power_of_two_times(int64_t order, int64_t block) {
  return block > 0 && block % order == 0 &&
         std::has_single_bit(static_cast<uint64_t>(block / order));
}

template <size_t order>
constexpr Base built_in(const Signs<order>& signs, bool transpose) {
  Base base{.order = order, .is_transposed = transpose};
  for (size_t row = 0; row < order; ++row) {
    for (size_t column = 0; column < order; ++column) {
      if (is_negative(signs, transpose, row, column)) base.negative[row] |= 1U << column;
    }
  }
  return base;
}

template <bool transpose>
constexpr std::array built_in_bases{Base{}, built_in(signs_12, transpose),
                                    built_in(signs_20, transpose), built_in(signs_28, transpose)};

Base callers_base(const Tensor& base, bool transpose) {
  require_float(base);
  const int64_t order = base.shape[0];
  require(base.rank == 2 && base.shape[1] == order && order >= 1 && order <= max_order,
          "base has shape ", base.sizes(), ", but must be a square matrix of order 1 to ",
          max_order);
  return {.order = static_cast<int>(order),
          .is_callers = true,
          .is_transposed = transpose,
          .dtype = base.dtype,
          .data = base.data,
          .stride = {base.stride[transpose ? 1 : 0], base.stride[transpose ? 0 : 1]}};
}

Scaling scaling_of(double scale, int block) {
  require(std::abs(scale) <= std::numeric_limits<float>::max(), "scale is ", scale,
          ", but must be within float32's range");
  const double factor = scale / std::sqrt(block);
  const double least = 1.0 / std::bit_ceil(static_cast<unsigned>(block));
  const double before = std::max(std::ldexp(1.0, std::min(std::ilogb(factor), 0)), least);
  return {static_cast<float>(before), static_cast<float>(factor / before)};
}

// What a call says of its matrix.
struct Matrix {
  int64_t block = 0;
  double scale = 1;
  Tensor base;
  bool transpose = false;
};

template <class Args>
Matrix matrix_of(const Args& args, const TensorReader& reader) {
  require(args.reserved == 0, "reserved is ", args.reserved, ", but must be zero");
  return {args.block, args.scale, reader.optional(args.base, "base"), args.transpose != 0};
}

// All of a problem but its parts.
Problem problem_of(const Matrix& matrix, const Tensors& tensors) {
  Base base = matrix.base ? callers_base(matrix.base, matrix.transpose) : Base{};
  const int64_t whole_axis = tensors.length() > 0 ? tensors.length() : base.order;
  const int64_t block = matrix.block != 0 ? matrix.block : whole_axis;
  const char* subject =
      matrix.block != 0 ? "block is " : "block defaults to the last axis, which is ";
  require(block >= 1 && block <= max_block, subject, block, ", but must be from 1 to ", max_block);
  if (matrix.base) {
    require(is_power_of_two_times(base.order, block), subject, block,
            ", but must be a power of two times the order of base, which is ", base.order);
  } else {
    const auto& bases = matrix.transpose ? built_in_bases<true> : built_in_bases<false>;
    const auto* found = std::ranges::find_if(bases, [&](const Base& candidate) {
      return is_power_of_two_times(candidate.order, block);
    });
    require(found != bases.end(), subject, block,
            ", but without a base it must be a power of two times 1, 12, 20 or 28");
    base = *found;
  }
  return {.dtype = tensors.x.dtype,
          .out_dtype = tensors.out.dtype,
          .block = static_cast<int>(block),
          .base = base,
          .scaling = scaling_of(matrix.scale, static_cast<int>(block))};
}

void check_block_divides(int block, const Tensors& tensors) {
  require(tensors.length() % block == 0, "block is ", block,
          ", which does not divide the last axis of ", tensors.x.name, ", whose shape is ",
          tensors.x.sizes());
}

Factors factors_of(const Tensor& tensor) {
  if (!tensor) return {};
  return {.data = tensor.data,
          .stride = tensor.shape[0] > 1 ? tensor.stride[0] : 1,
          .dtype = tensor.dtype,
          .present = true};
}

// The strides of `scales_operand`.
Tensor strides_of_scales(Tensor scales, int block) {
  if (!scales) return scales;
  const int last = scales.rank - 1;
  for (int axis = 0; axis < last; ++axis) scales.stride[axis] *= block;
  if (scales.shape[last] == 1) scales.stride[last] = 1;  // so that dense rows join
  return scales;
}

Part part_of(const Tensors& tensors, int block) {
  const auto& [x, pre, post, out, scales] = tensors;
  const Tensor scale_strides = strides_of_scales(scales, block);
  const LastAxis last_axis = pre || post ? LastAxis::is_row : LastAxis::innermost;
  return {.out = out.data,
          .x = x.data,
          .scales = reinterpret_cast<float*>(scales.data),
          .pre = factors_of(pre),
          .post = factors_of(post),
          .loops = merge_axes(std::array{&out, &x, &scale_strides}, last_axis)};
}

Problem validate_single(const treadle_hadamard_args& args, const TensorReader& reader) {
  const Tensors tensors{reader.required(args.x, "x"), reader.optional(args.pre, "pre"),
                        reader.optional(args.post, "post"), reader.required(args.out, "out")};
  check_tensors(tensors);
  const Matrix matrix = matrix_of(args, reader);
  Problem problem = problem_of(matrix, tensors);
  check_block_divides(problem.block, tensors);
  if (!reader.planning()) check_overlap(tensors, {}, matrix.base);
  problem.parts[0] = part_of(tensors, problem.block);
  return problem;
}

Problem validate_pair(const treadle_hadamard_pair_args& args, const TensorReader& reader) {
  const Tensors first{reader.required(args.x[0], "x1"), reader.optional(args.pre[0], "pre[0]"),
                      reader.optional(args.post[0], "post[0]"),
                      reader.required(args.out[0], "out[0]")};
  const Tensors second{reader.required(args.x[1], "x2"), reader.optional(args.pre[1], "pre[1]"),
                       reader.optional(args.post[1], "post[1]"),
                       reader.required(args.out[1], "out[1]")};
  check_tensors(first);
  require_same_dtype(second.x, first.x);
  check_tensors(second);
  require(args.block != 0 || first.length() == second.length(), "x1 has a last axis of ",
          first.length(), " and x2 of ", second.length(), ", so block must be given");
  const Matrix matrix = matrix_of(args, reader);
  Problem problem = problem_of(matrix, first);
  check_block_divides(problem.block, first);
  check_block_divides(problem.block, second);
  if (!reader.planning()) {
    check_overlap(first, second, matrix.base);
    check_overlap(second, first, matrix.base);
  }
  problem.parts = {part_of(first, problem.block), part_of(second, problem.block)};
  return problem;
}

Problem validate_quantize(const treadle_hadamard_quantize_args& args, const TensorReader& reader) {
  const Tensors tensors{.x = reader.required(args.x, "x"),
                        .pre = reader.optional(args.pre, "pre"),
                        .out = reader.required(args.values, "values"),
                        .scales = reader.required(args.scales, "scales")};
  const auto& [x, pre, post, values, scales] = tensors;
  check_inputs(tensors);
  if (values.dtype != DType::int8 && values.dtype != DType::float8) {
    fail(TREADLE_INVALID_DTYPE, "values is ", values.dtype, ", but must be ", DType::int8, " or ",
         DType::float8);
  }
  require_shape(values, x.sizes());
  Problem problem = problem_of({.block = args.block}, tensors);
  check_block_divides(problem.block, tensors);
  require_dtype(scales, DType::float32);
  Tensor blocks = x;
  blocks.shape[x.rank - 1] /= problem.block;
  require_shape(scales, blocks.sizes());
  if (!reader.planning()) {
    require_no_overlap(values, {&x, &pre, &scales});
    require_no_overlap(scales, {&x, &pre});
  }
  problem.parts[0] = part_of(tensors, problem.block);
  return problem;
}

constexpr Operation<treadle_hadamard_args, Problem> single_operation{
    .name = "hadamard", .defaults = {.scale = 1}, .validate = validate_single, .kernels = kernels};

constexpr Operation<treadle_hadamard_pair_args, Problem> pair_operation{.name = "hadamard_pair",
                                                                        .defaults = {.scale = 1},
                                                                        .validate = validate_pair,
                                                                        .kernels = kernels};

constexpr Operation<treadle_hadamard_quantize_args, Problem> quantize_operation{
    .name = "hadamard_quantize", .defaults = {}, .validate = validate_quantize, .kernels = kernels};

}  // namespace
}  // namespace treadle::hadamard

void treadle_hadamard_args_init(treadle_hadamard_args* args, size_t struct_size) {
  treadle::hadamard::single_operation.init(args, struct_size);
}

treadle_status treadle_hadamard_plan(treadle_context* context, const treadle_hadamard_args* args,
                                     treadle_plan* plan) {
  return treadle::hadamard::single_operation.plan(context, args, plan);
}

treadle_status treadle_hadamard(treadle_context* context, const treadle_hadamard_args* args,
                                const treadle_launch* launch) {
  return treadle::hadamard::single_operation.run(context, args, launch);
}

void treadle_hadamard_pair_args_init(treadle_hadamard_pair_args* args, size_t struct_size) {
  treadle::hadamard::pair_operation.init(args, struct_size);
}

treadle_status treadle_hadamard_pair_plan(treadle_context* context,
                                          const treadle_hadamard_pair_args* args,
                                          treadle_plan* plan) {
  return treadle::hadamard::pair_operation.plan(context, args, plan);
}

treadle_status treadle_hadamard_pair(treadle_context* context,
                                     const treadle_hadamard_pair_args* args,
                                     const treadle_launch* launch) {
  return treadle::hadamard::pair_operation.run(context, args, launch);
}

void treadle_hadamard_quantize_args_init(treadle_hadamard_quantize_args* args, size_t struct_size) {
  treadle::hadamard::quantize_operation.init(args, struct_size);
}

treadle_status treadle_hadamard_quantize_plan(treadle_context* context,
                                              const treadle_hadamard_quantize_args* args,
                                              treadle_plan* plan) {
  return treadle::hadamard::quantize_operation.plan(context, args, plan);
}

treadle_status treadle_hadamard_quantize(treadle_context* context,
                                         const treadle_hadamard_quantize_args* args,
                                         const treadle_launch* launch) {
  return treadle::hadamard::quantize_operation.run(context, args, launch);
}
