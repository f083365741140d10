// Recipes for products, on dense and on quantized weights.
#include <algorithm>

#include "recipes.h"

namespace treadle::fuzz {
namespace {

struct Dtypes {
  treadle_dtype a, b, out;
};

Dtypes any_dtypes(Call& call) {
  const treadle_dtype narrow = call.any_float(), out = call.one_in(4) ? float32 : narrow;
  return call.pick<Dtypes>({{narrow, narrow, out},
                            {narrow, narrow, out},
                            {float32, narrow, out},
                            {narrow, float32, out}});
}

// Usually small, but one side at a time passes the kernels' blocks.
int64_t side(Call& call) { return call.size(call.pick({8, 40, 40, 150, 1200})); }

treadle_matmul_args matmul(Call& call) {
  auto args = defaults(treadle_matmul_args_init);
  const Dtypes dtypes = any_dtypes(call);
  const int64_t rows = side(call), columns = side(call), depth = side(call);
  Shape a = call.batch(TREADLE_MAX_RANK - 2), b = a, out = a;
  for (size_t axis = 0; axis < out.size(); ++axis) {
    if (!call.one_in(3)) continue;
    out[axis] = (call.one_in(2) ? a : b)[axis] = times(out[axis], call.size(3, 1));
  }
  if (call.one_in(3)) (call.one_in(2) ? a : b).clear();
  if (a.empty() != b.empty()) out = a.empty() ? b : a;
  args.a = call.input(joined(a, {rows, depth}), dtypes.a);
  args.b = call.input(joined(b, {depth, columns}), dtypes.b);
  args.bias = call.optional(Access::read, {columns}, call.any_float());
  args.out = call.output(joined(out, {rows, columns}), dtypes.out);
  args.alpha = call.real(call.pick({1.0, 1.0, -0.5, 0.0}));
  args.beta = call.real(call.pick({0.0, 0.0, 1.0}));
  args.activation = call.option(call.one_in(2) ? call.below(TREADLE_ACTIVATION_SWIGLU_OAI) : 0);
  args.precision = call.option(call.below(3));
  call.costs(joined(out, {rows, columns, depth}));
  return args;
}

// The input, the output and the precision of a layer.
template <class Args>
void choose_layer(Call& call, int64_t columns, int64_t depth, Dtypes dtypes, Args& args) {
  Shape rows = call.one_in(2) ? call.batch(TREADLE_MAX_RANK - 1) : Shape{call.size(70)};
  args.x = call.input(joined(rows, {depth}), dtypes.a);
  args.out = call.output(joined(rows, {columns}), dtypes.out);
  args.precision = call.option(call.below(3));
  call.costs(joined(rows, {columns, depth}));
}

treadle_linear_args linear(Call& call) {
  auto args = defaults(treadle_linear_args_init);
  const Dtypes dtypes = any_dtypes(call);
  const int64_t columns = side(call), depth = side(call);
  choose_layer(call, columns, depth, dtypes, args);
  args.weight = call.input({columns, depth}, dtypes.b);
  args.bias = call.optional(Access::read, {columns}, call.any_float());
  args.reserved = call.option(0);
  return args;
}

treadle_gated_linear_args gated_linear(Call& call) {
  auto args = defaults(treadle_gated_linear_args_init);
  const Dtypes dtypes = any_dtypes(call);
  const int64_t columns = side(call), depth = side(call);
  choose_layer(call, columns, depth, dtypes, args);
  args.w_gate = call.input({columns, depth}, dtypes.b);
  args.w_up = call.input({columns, depth}, dtypes.b);
  choose_gating(call, args);
  return args;
}

// ---- Quantized weights -------------------------------------------------------------------------

constexpr int64_t rotation = 128;  // to which EXL3 pads both sizes

// The format and sizes that a layer's weights share.
struct Quantized {
  bool is_exl3;
  int64_t padded_columns, padded_depth, columns, depth;

  explicit Quantized(Call& call) : is_exl3(call.one_in(2)) {
    columns = padded_columns = is_exl3 ? times(rotation, call.size(2)) : call.size(100);
    depth = padded_depth =
        times(is_exl3 ? rotation : call.pick({32, 256}), call.size(call.pick({2, 2, 9}), 1));
    if (!is_exl3 || !call.one_in(3)) return;
    if (columns > 0) columns -= call.below(rotation);
    depth -= call.below(rotation);
  }

  const treadle_quantized_weight* weight(Call& call) const {
    treadle_quantized_weight weight{.struct_size = sizeof weight};
    weight.format = call.option(is_exl3 ? TREADLE_WEIGHT_EXL3 : TREADLE_WEIGHT_GGUF);
    is_exl3 ? add_trellis(call, weight) : add_blocks(call, weight);
    weight.out_features = call.integer(columns == padded_columns && call.one_in(2) ? 0 : columns);
    weight.in_features = call.integer(depth == padded_depth && call.one_in(2) ? 0 : depth);
    weight.reserved = call.option(0);
    return call.sealed(weight);
  }

  Dtypes dtypes(Call& call) const {
    const treadle_dtype dtype = call.any_float();
    return {.a = dtype, .out = call.one_in(4) ? float32 : dtype};
  }

 private:
  void add_blocks(Call& call, treadle_quantized_weight& weight) const {
    struct Block {
      int type, weights, bytes;
    };
    constexpr Block blocks[] = {{TREADLE_GGUF_Q4_0, 32, 18},   {TREADLE_GGUF_Q5_0, 32, 22},
                                {TREADLE_GGUF_Q8_0, 32, 34},   {TREADLE_GGUF_Q4_K, 256, 144},
                                {TREADLE_GGUF_Q5_K, 256, 176}, {TREADLE_GGUF_Q6_K, 256, 210}};
    const Block block = blocks[call.below(depth % 256 == 0 ? 6 : 3)];
    weight.type = call.option(block.type);
    weight.data =
        call.tensor(Access::read, {columns, times(depth / block.weights, block.bytes)}, uint8, 1);
  }

  void add_trellis(Call& call, treadle_quantized_weight& weight) const {
    const int64_t words = call.pick({16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128});
    weight.type = call.option(call.below(3));
    weight.multiplier = call.option(weight.type != 0 && call.one_in(4) ? 0x12345679 : 0);
    weight.data =
        call.tensor(Access::read, {padded_depth / 16, padded_columns / 16, words}, int16, 1);
    weight.suh = call.tensor(Access::read, {padded_depth}, float16, 0);
    weight.svh = call.tensor(Access::read, {padded_columns}, float16, 0);
  }
};

treadle_linear_args quantized_linear(Call& call) {
  auto args = defaults(treadle_linear_args_init);
  const Quantized layer(call);
  choose_layer(call, layer.columns, layer.depth, layer.dtypes(call), args);
  args.quantized_weight = layer.weight(call);
  args.bias = call.optional(Access::read, {layer.columns}, call.any_float());
  if (call.goes_wrong()) args.weight = args.x;
  return args;
}

treadle_gated_linear_args quantized_gated_linear(Call& call) {
  auto args = defaults(treadle_gated_linear_args_init);
  const Quantized layer(call);
  choose_layer(call, layer.columns, layer.depth, layer.dtypes(call), args);
  args.quantized_gate = layer.weight(call);
  args.quantized_up = (call.goes_wrong() ? Quantized(call) : layer).weight(call);
  choose_gating(call, args);
  return args;
}

treadle_dequantize_args dequantize(Call& call) {
  auto args = defaults(treadle_dequantize_args_init);
  const Quantized layer(call);
  const bool is_rotated = layer.is_exl3 && call.one_in(3);
  args.weight = layer.weight(call);
  args.out = call.output(is_rotated ? Shape{layer.padded_columns, layer.padded_depth}
                                    : Shape{layer.columns, layer.depth},
                         call.any_float());
  args.rotated = call.option(is_rotated ? 1 : 0);
  args.reserved = call.option(0);
  return args;
}

}  // namespace

std::vector<Recipe> product_recipes() {
  return {TREADLE_RECIPE(matmul, matmul),
          TREADLE_RECIPE(linear, linear),
          TREADLE_RECIPE(gated_linear, gated_linear),
          TREADLE_RECIPE(quantized_linear, linear),
          TREADLE_RECIPE(quantized_gated_linear, gated_linear),
          TREADLE_RECIPE(dequantize, dequantize)};
}

}  // namespace treadle::fuzz
