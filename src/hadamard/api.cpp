// The C entry points of `hadamard` and `hadamard_pair`, and the checks that every caller and back
// end shares.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/operation.h"
#include "core/overlap.h"
#include "hadamard/kernels.h"

namespace treadle::hadamard {
namespace {

// The tensors of one transform.
struct Tensors {
  Tensor x;
  Tensor pre;
  Tensor post;
  Tensor out;

  int64_t length() const { return x.shape[x.rank - 1]; }
};

void check_tensors(const Tensors& tensors) {
  const auto& [x, pre, post, out] = tensors;
  require_float(x);
  require(x.rank >= 1, x.name, " has shape [], but must have an axis to transform");
  for (const Tensor* factors : {&pre, &post}) {
    if (!*factors) continue;
    require_float(*factors);
    require_shape(*factors, x.sizes().last(1));
  }
  require_same_dtype(out, x);
  require_shape(out, x.sizes());
}

// `other` is the other transform of a pair, or absent.
void check_overlap(const Tensors& own, const Tensors& other) {
  const Tensor absent;
  require_no_overlap(own.out, {is_same_view(own.out, own.x) ? &absent : &own.x, &own.pre, &own.post,
                               &other.x, &other.pre, &other.post, &other.out});
}

int block_of(int64_t given, const Tensors& tensors) {
  const int64_t block = given != 0 ? given : std::max<int64_t>(tensors.length(), 1);
  require(block >= 1 && block <= max_block && std::has_single_bit(static_cast<uint64_t>(block)),
          given != 0 ? "block is " : "block defaults to the last axis, which is ", block,
          ", but must be a power of two from 1 to ", max_block);
  require(tensors.length() % block == 0, "block is ", block,
          ", which does not divide the last axis of ", tensors.x.name, ", whose shape is ",
          tensors.x.sizes());
  return static_cast<int>(block);
}

Scaling scaling_of(double scale, int block) {
  require(std::abs(scale) <= std::numeric_limits<float>::max(), "scale is ", scale,
          ", but must be within float32's range");
  const double factor = scale / std::sqrt(block);
  const double before = std::max(std::ldexp(1.0, std::min(std::ilogb(factor), 0)), 1.0 / max_block);
  return {static_cast<float>(before), static_cast<float>(factor / before)};
}

Factors factors_of(const Tensor& tensor) {
  if (!tensor) return {};
  return {.data = tensor.data,
          .stride = tensor.shape[0] > 1 ? tensor.stride[0] : 1,
          .dtype = tensor.dtype,
          .present = true};
}

Part part_of(const Tensors& tensors) {
  const auto& [x, pre, post, out] = tensors;
  const LastAxis last_axis = pre || post ? LastAxis::is_row : LastAxis::innermost;
  return {.out = out.data,
          .x = x.data,
          .pre = factors_of(pre),
          .post = factors_of(post),
          .loops = merge_axes(std::array{&out, &x}, last_axis)};
}

Problem validate_single(const treadle_hadamard_args& args, const TensorReader& reader) {
  const Tensors tensors{reader.required(args.x, "x"), reader.optional(args.pre, "pre"),
                        reader.optional(args.post, "post"), reader.required(args.out, "out")};
  check_tensors(tensors);
  const int block = block_of(args.block, tensors);
  if (!reader.planning()) check_overlap(tensors, {});
  return {tensors.x.dtype, block, scaling_of(args.scale, block), {part_of(tensors)}};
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
  const int block = block_of(args.block, first);
  block_of(args.block, second);
  if (!reader.planning()) {
    check_overlap(first, second);
    check_overlap(second, first);
  }
  return {first.x.dtype, block, scaling_of(args.scale, block), {part_of(first), part_of(second)}};
}

constexpr Operation<treadle_hadamard_args, Problem> single_operation{
    .name = "hadamard", .defaults = {.scale = 1}, .validate = validate_single, .kernels = kernels};

constexpr Operation<treadle_hadamard_pair_args, Problem> pair_operation{.name = "hadamard_pair",
                                                                        .defaults = {.scale = 1},
                                                                        .validate = validate_pair,
                                                                        .kernels = kernels};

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
