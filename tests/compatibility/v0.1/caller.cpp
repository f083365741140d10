// Names everything in release 0.1's C++ header. Designated initialisers also fix the members'
// order.
#include <cstdio>
#include <treadle/treadle.hpp>

// These are compiled but never run. caller.c checks what they would do.
// clang-format off
namespace names {

using namespace treadle;

void attention_calls(const Context& context, const Tensor& t, Launch launch) {
  const Quantization codes{.scales = t, .format = CacheFormat::int8, .rotated = true};
  const AttentionArgs args{
      .q = t, .k = t, .v = t, .out = t, .lse = t, .cu_seqlens_q = t, .cu_seqlens_k = t,
      .scale = 1.0, .causal = true, .align = Align::top_left, .window_left = 1, .window_right = 1,
      .q_offset = 1, .k_offset = 1, .q_lengths = t, .kv_lengths = t, .kv_starts = t, .softcap = 1.0,
      .alibi_slopes = t, .bias = t, .mask = t, .block_mask = t, .block_size = {1, 1}, .sinks = t,
      .dropout = 0.5, .seed = 1, .seed_tensor = t, .out_dtype = float32, .page_table = t,
      .k_quantization = codes, .v_quantization = codes, .num_splits = 1, .batch_invariant = true,
      .deterministic = true, .kernel = ""};
  attention(context, args, launch);
  attention_probs(context, args, launch);
  plan(context, AttentionProbsArgs{args});
  attention_backward(context, AttentionBackwardArgs{.forward = args, .d_out = t, .d_lse = t,
      .dq = t, .dk = t, .dv = t, .d_bias = t, .d_sinks = t, .kernel = ""}, launch);
  cache_append(context, CacheAppendArgs{.k = t, .v = t, .k_cache = t, .v_cache = t, .slots = t,
      .q = t, .cos = t, .sin = t, .positions = t, .k_quantization = codes, .v_quantization = codes,
      .interleaved = true, .kernel = ""}, launch);

  const MergeAttentionArgs parts{.outs = {t, t}, .lses = {t, t}, .out = t, .lse = t, .kernel = ""};
  merge_attention(context, parts, launch);
  merge_attention_backward(context, MergeAttentionBackwardArgs{.forward = parts, .d_out = t,
      .d_lse = t, .d_outs = {t, t}, .d_lses = {t, t}, .kernel = ""}, launch);
}

void product_calls(const Context& context, const Tensor& t, Launch launch) {
  const Weight gguf = GgufWeight{.blocks = t, .type = GgufType::q4_0};
  const Weight exl3 = Exl3Weight{.trellis = t, .suh = t, .svh = t, .codebook = Codebook::mcg,
      .multiplier = 1, .out_features = 1, .in_features = 1};
  matmul(context, MatmulArgs{.a = t, .b = t, .bias = t, .out = t, .alpha = 1.0, .beta = 1.0,
      .activation = Activation::none, .precision = Precision::exact, .kernel = ""}, launch);
  linear(context, LinearArgs{.x = t, .weight = t, .bias = t, .out = t,
      .precision = Precision::tf32, .kernel = ""}, launch);
  gated_linear(context, GatedLinearArgs{.x = t, .w_gate = gguf, .w_up = gguf, .out = t,
      .activation = Activation::silu, .precision = Precision::narrow, .alpha = 1.0, .limit = 1.0,
      .kernel = ""}, launch);
  dequantize(context, DequantizeArgs{.weight = exl3, .out = t, .rotated = true, .kernel = ""}, launch);
}

void rowwise_calls(const Context& context, const Tensor& t, Launch launch) {
  const RopeArgs turn{.x = t, .cos = t, .sin = t, .positions = t, .out = t, .interleaved = true,
      .kernel = ""};
  rope(context, turn, launch);
  rope_backward(context, RopeBackwardArgs{.forward = turn, .d_out = t, .dx = t, .kernel = ""}, launch);

  const RmsNormArgs norm{.x = t, .weight = t, .residual = t, .out = t, .eps = 1.0,
      .weight_offset = 1.0, .kernel = ""};
  rms_norm(context, norm, launch);
  rms_norm_backward(context, RmsNormBackwardArgs{.forward = norm, .d_out = t, .d_residual = t,
      .dx = t, .d_weight = t, .kernel = ""}, launch);

  const GluArgs halves{.x = t, .out = t, .dim = 0, .activation = Activation::sigmoid,
      .gate = Gate::first, .alpha = 1.0, .limit = 1.0, .kernel = ""};
  glu(context, halves, launch);
  glu_backward(context, GluBackwardArgs{.forward = halves, .d_out = t, .dx = t, .kernel = ""}, launch);

  const GatedArgs pair{.gate = t, .value = t, .out = t, .activation = Activation::swiglu_oai,
      .alpha = 1.0, .limit = 1.0, .kernel = ""};
  gated(context, pair, launch);
  gated_backward(context, GatedBackwardArgs{.forward = pair, .d_out = t, .d_gate = t, .d_value = t,
      .kernel = ""}, launch);

  hadamard(context, HadamardArgs{.x = t, .pre = t, .post = t, .out = t, .block = 1, .scale = 1.0,
      .base = t, .transpose = true, .kernel = ""}, launch);
  hadamard_pair(context, HadamardPairArgs{.x = {t, t}, .pre = {t, t}, .post = {t, t}, .out = {t, t},
      .block = 1, .scale = 1.0, .base = t, .transpose = true, .kernel = ""}, launch);
  hadamard_quantize(context, HadamardQuantizeArgs{.x = t, .pre = t, .values = t, .scales = t,
      .block = 1, .kernel = ""}, launch);
}

template <class... Values>
void use(const Values&...) {}

void the_rest(const Context& context, const Tensor& t, const Sizes& sizes) {
  use(float16, bfloat16, float8_e4m3fn, int8, uint8, int16, int32, int64, boolean, cuda(), cuda(1));
  use(CacheFormat::plain, CacheFormat::int4, CacheFormat::fp8, Align::bottom_right, Gate::second,
      Gate::even, Activation::gelu, Activation::gelu_tanh, Activation::gelu_quick, Activation::relu,
      GgufType::q5_0, GgufType::q8_0, GgufType::q4_k, GgufType::q5_k, GgufType::q6_k,
      Codebook::three_inst, Codebook::mul1);
  use(context.get(), context.info(), context.kernels("glu"), t.view(), static_cast<bool>(t),
      Sizes(std::span(sizes.data(), sizes.size())),
      Launch{.stream = nullptr, .workspace = nullptr, .workspace_bytes = 0});
  context.check(nullptr);
  throw_if_failed(TREADLE_OK);
}

}  // namespace names
// clang-format on

int main() {
  float values[] = {1, 2, 3, 4};
  const treadle::Context context(treadle::cpu, 1);
  const auto evens = treadle::Tensor(values, treadle::float32, {2}, treadle::cpu).with_strides({2});
  treadle::hadamard(context, {.x = evens, .out = evens, .block = 1, .scale = 2});
  try {
    treadle::hadamard(context, {.x = evens, .out = evens, .block = 4});
  } catch (const treadle::Error& error) {
    if (error.status() == TREADLE_INVALID_VALUE && values[1] == 2 && values[2] == 6) return 0;
  }
  std::fprintf(stderr, "Treadle %s breaks a C++ program written for 0.1.\n", treadle_version());
  return 1;
}
