// Recipes for the operations on rows and on single elements: norms, Hadamard transforms and gates.
#include <tuple>

#include "recipes.h"

namespace treadle::fuzz {
namespace {

// [..., N]
Shape rows_of(Call& call, int64_t length) {
  const bool is_tall = length < 300 && call.one_in(4);
  return joined(is_tall ? Shape{call.size(300)} : call.batch(TREADLE_MAX_RANK - 1), {length});
}

Shape any_rows(Call& call) { return rows_of(call, call.size(call.pick({20, 150, 150, 5000}))); }

// ---- RMS normalisation -------------------------------------------------------------------------

// All but its rows.
treadle_rms_norm_args norm_of(Call& call, const Shape& shape) {
  auto args = defaults(treadle_rms_norm_args_init);
  args.weight = call.input({shape.back()}, call.any_float());
  args.eps = call.real(call.pick({args.eps, 0.0}));
  args.weight_offset = call.real(call.below(2));
  return args;
}

treadle_rms_norm_args rms_norm(Call& call) {
  const Shape shape = any_rows(call);
  const treadle_dtype dtype = call.any_float();
  treadle_rms_norm_args args = norm_of(call, shape);
  std::tie(args.x, args.out) = call.in_and_out(shape, dtype);
  args.residual = call.optional(Access::write, shape, call.pick({dtype, float32}));
  return args;
}

treadle_rms_norm_backward_args rms_norm_backward(Call& call) {
  const Shape shape = any_rows(call);
  const treadle_dtype dtype = call.any_float(), sum_dtype = call.pick({dtype, float32});
  treadle_rms_norm_args forward = norm_of(call, shape);
  (call.one_in(2) ? forward.residual : forward.x) = call.input(shape, sum_dtype);
  auto args = defaults(treadle_rms_norm_backward_args_init);
  args.forward = call.sealed(forward);
  args.d_out = call.input(shape, dtype);
  args.d_residual = call.optional(Access::read, shape, sum_dtype);
  args.dx = call.output(shape, sum_dtype);
  args.d_weight = call.optional(Access::write, {shape.back()}, float32);
  return args;
}

// ---- Hadamard transforms -----------------------------------------------------------------------

constexpr int64_t max_block = 32768;
constexpr int64_t max_order = 172;

int64_t any_block(Call& call, int64_t order) {
  int64_t block = order;
  for (int left = call.below(call.pick({6, 9, 16})); left > 0; --left) {
    if (block <= max_block / 2 || call.goes_wrong()) block = times(block, 2);
  }
  return block;
}

int64_t built_in_order(Call& call) { return call.pick({1, 1, 1, 12, 20, 28}); }

// Gives the block.
template <class Args>
int64_t choose_matrix(Call& call, Args& args) {
  const bool has_base = call.one_in(4);
  const int64_t order = has_base ? call.limited(40, max_order) : built_in_order(call);
  const int64_t block = any_block(call, order);
  if (has_base) args.base = call.input({order, order}, call.any_float());
  args.block = call.integer(block);
  args.scale = call.real(call.pick({1.0, 0.1, -8.0, 0.0}));
  args.transpose = call.option(call.below(2));
  args.reserved = call.option(0);
  return block;
}

const treadle_tensor* factors(Call& call, const Shape& shape) {
  return call.optional(Access::read, {shape.back()}, call.any_float());
}

treadle_hadamard_args hadamard(Call& call) {
  auto args = defaults(treadle_hadamard_args_init);
  const int64_t block = choose_matrix(call, args);
  const Shape shape = rows_of(call, times(block, call.size(3)));
  if (shape.back() == block && call.one_in(2)) args.block = 0;
  std::tie(args.x, args.out) = call.in_and_out(shape, call.any_float());
  args.pre = factors(call, shape);
  args.post = factors(call, shape);
  return args;
}

treadle_hadamard_pair_args hadamard_pair(Call& call) {
  auto args = defaults(treadle_hadamard_pair_args_init);
  const int64_t block = choose_matrix(call, args);
  const treadle_dtype dtype = call.any_float();
  for (const int part : {0, 1}) {
    const Shape shape = rows_of(call, times(block, call.size(3)));
    std::tie(args.x[part], args.out[part]) = call.in_and_out(shape, dtype);
    args.pre[part] = factors(call, shape);
    args.post[part] = factors(call, shape);
  }
  return args;
}

treadle_hadamard_quantize_args hadamard_quantize(Call& call) {
  auto args = defaults(treadle_hadamard_quantize_args_init);
  const int64_t block = any_block(call, built_in_order(call)), blocks = call.size(3);
  Shape shape = rows_of(call, times(block, blocks));
  args.block = call.integer(blocks == 1 && call.one_in(2) ? 0 : block);
  args.x = call.input(shape, call.any_float());
  args.pre = factors(call, shape);
  args.values = call.output(shape, call.pick({int8, float8}));
  shape.back() = blocks;
  args.scales = call.output(shape, float32);
  return args;
}

// ---- Gates -------------------------------------------------------------------------------------

struct Glu {
  treadle_glu_args args = defaults(treadle_glu_args_init);
  treadle_dtype dtype;
  Shape half, whole;

  explicit Glu(Call& call) : dtype(call.any_float()), half(any_rows(call)), whole(half) {
    const int64_t rank = std::ssize(half),
                  axis = rank - 1 - (call.one_in(2) ? call.below(rank) : 0);
    whole[axis] = times(whole[axis], 2);
    args.x = call.input(whole, dtype);
    args.dim = call.integer(call.pick({axis, axis - rank}));
    args.gate = call.option(call.below(3));
    choose_gating(call, args);
  }
};

treadle_glu_args glu(Call& call) {
  Glu made(call);
  made.args.out = call.output(made.half, made.dtype);
  return made.args;
}

treadle_glu_backward_args glu_backward(Call& call) {
  const Glu made(call);
  auto args = defaults(treadle_glu_backward_args_init);
  args.forward = call.sealed(made.args);
  args.d_out = call.input(made.half, made.dtype);
  args.dx = call.output(made.whole, made.dtype);
  return args;
}

Shape any_shape(Call& call) { return call.one_in(16) ? Shape{} : any_rows(call); }

treadle_gated_args gated(Call& call) {
  auto args = defaults(treadle_gated_args_init);
  const Shape shape = any_shape(call);
  const treadle_dtype dtype = call.any_float();
  std::tie(args.gate, args.out) = call.in_and_out(shape, dtype);
  args.value = call.input(shape, dtype);
  if (call.one_in(2)) std::swap(args.gate, args.value);
  args.reserved = call.option(0);
  choose_gating(call, args);
  return args;
}

treadle_gated_backward_args gated_backward(Call& call) {
  auto forward = defaults(treadle_gated_args_init);
  auto args = defaults(treadle_gated_backward_args_init);
  const Shape shape = any_shape(call);
  const treadle_dtype dtype = call.any_float();
  choose_gating(call, forward);
  forward.gate = call.input(shape, dtype);
  if (forward.activation == TREADLE_ACTIVATION_SWIGLU_OAI || !call.one_in(3)) {
    forward.value = call.input(shape, dtype);
    args.d_value = call.output(shape, dtype);
  }
  args.forward = call.sealed(forward);
  args.d_out = call.input(shape, dtype);
  args.d_gate = call.output(shape, dtype);
  return args;
}

}  // namespace

std::vector<Recipe> rowwise_recipes() {
  return {TREADLE_RECIPE(rms_norm, rms_norm),
          TREADLE_RECIPE(rms_norm_backward, rms_norm_backward),
          TREADLE_RECIPE(hadamard, hadamard),
          TREADLE_RECIPE(hadamard_pair, hadamard_pair),
          TREADLE_RECIPE(hadamard_quantize, hadamard_quantize),
          TREADLE_RECIPE(glu, glu),
          TREADLE_RECIPE(glu_backward, glu_backward),
          TREADLE_RECIPE(gated, gated),
          TREADLE_RECIPE(gated_backward, gated_backward)};
}

}  // namespace treadle::fuzz
