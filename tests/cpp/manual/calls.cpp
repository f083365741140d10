#include "calls.h"

#include "treadle/treadle.hpp"

namespace treadle::testing {
namespace {

constexpr int64_t tokens = 4096;
constexpr int64_t heads = 32;
constexpr int64_t kv_heads = 8;
constexpr int64_t head_dim = 128;
constexpr int64_t width = heads * head_dim;
constexpr int64_t pages = 64;
constexpr int64_t page_size = tokens / pages;

template <class Args>
Planner planner(const Args& args) {
  return [args](treadle_context* context) -> const char* {
    detail::Views views;
    const auto call = detail::lower(args, views);
    treadle_plan plan{.struct_size = sizeof plan};
    return call.plan(context, &call.args, &plan) == TREADLE_OK ? plan.kernel : nullptr;
  };
}

}  // namespace

std::map<std::string, Planner> typical_calls(treadle_dtype dtype, treadle_device device) {
  const auto of = [&](treadle_dtype type, const Sizes& shape) {
    return Tensor(nullptr, type, shape, device);
  };
  const Tensor q = of(dtype, {1, tokens, heads, head_dim});
  const Tensor k = of(dtype, {1, tokens, kv_heads, head_dim});
  const Tensor lse = of(float32, {1, heads, tokens});
  const Tensor one_q = of(dtype, {1, 1, heads, head_dim});
  const Tensor cache = of(dtype, {pages, page_size, kv_heads, head_dim});
  const Tensor codes = of(int8, {pages, page_size, kv_heads, head_dim});
  const Quantization in_int8{of(float16, {pages, page_size, kv_heads, head_dim / 32}),
                             CacheFormat::int8};
  const Tensor angles = of(float32, {tokens, head_dim / 2});
  const Tensor x = of(dtype, {tokens, width});
  const Tensor row = of(dtype, {1, width});
  const Tensor weight = of(dtype, {width, width});
  const GgufWeight gguf{of(uint8, {width, width / 256 * 144}), GgufType::q4_k};
  const Exl3Weight exl3{of(int16, {width / 16, width / 16, 64}), of(float16, {width}),
                        of(float16, {width})};

  const AttentionArgs prefill{.q = q, .k = k, .v = k, .out = q, .lse = lse, .causal = true};
  const AttentionArgs decode{.q = one_q,
                             .k = cache,
                             .v = cache,
                             .out = one_q,
                             .kv_lengths = of(int32, {1}),
                             .page_table = of(int32, {1, pages})};
  const CacheAppendArgs append{
      .k = k, .v = k, .k_cache = cache, .v_cache = cache, .slots = of(int32, {1, tokens})};
  AttentionArgs quantized_decode = decode;
  quantized_decode.k = quantized_decode.v = codes;
  quantized_decode.k_quantization = quantized_decode.v_quantization = in_int8;
  CacheAppendArgs quantized_append = append;
  quantized_append.k_cache = quantized_append.v_cache = codes;
  quantized_append.k_quantization = quantized_append.v_quantization = in_int8;
  const MergeAttentionArgs merge{.outs = {q, q}, .lses = {lse, lse}, .out = q};
  const RopeArgs rope{.x = q, .cos = angles, .sin = angles, .out = q};
  const GluArgs glu{.x = of(dtype, {tokens, 2 * width}), .out = x};
  const GatedArgs gated{.gate = x, .value = x, .out = x};
  const RmsNormArgs norm{.x = x, .weight = of(dtype, {width}), .out = x};

  std::map<std::string, Planner> calls{
      {"attention, prefill", planner(prefill)},
      {"attention, decoding", planner(decode)},
      {"attention, quantized cache", planner(quantized_decode)},
      {"attention_backward",
       planner(AttentionBackwardArgs{.forward = prefill, .d_out = q, .dq = q, .dk = k, .dv = k})},
      {"attention_probs",
       planner(AttentionProbsArgs{{.q = q, .k = k, .out = of(dtype, {1, heads, tokens, tokens})}})},
      {"merge_attention", planner(merge)},
      {"merge_attention_backward",
       planner(MergeAttentionBackwardArgs{
           .forward = merge, .d_out = q, .d_outs = merge.outs, .d_lses = merge.lses})},
      {"rope", planner(rope)},
      {"rope_backward", planner(RopeBackwardArgs{.forward = rope, .d_out = q, .dx = q})},
      {"cache_append", planner(append)},
      {"cache_append, quantized cache", planner(quantized_append)},
      {"dequantize", planner(DequantizeArgs{.weight = gguf, .out = weight})},
      {"hadamard", planner(HadamardArgs{.x = x, .out = x, .block = head_dim})},
      {"hadamard_pair", planner(HadamardPairArgs{.x = {x, x}, .out = {x, x}, .block = head_dim})},
      {"hadamard_quantize", planner(HadamardQuantizeArgs{.x = x,
                                                         .values = of(int8, {tokens, width}),
                                                         .scales = of(float32, {tokens, heads}),
                                                         .block = head_dim})},
      {"glu", planner(glu)},
      {"glu_backward", planner(GluBackwardArgs{.forward = glu, .d_out = x, .dx = glu.x})},
      {"gated", planner(gated)},
      {"gated_backward",
       planner(GatedBackwardArgs{.forward = gated, .d_out = x, .d_gate = x, .d_value = x})},
      {"rms_norm", planner(norm)},
      {"rms_norm_backward", planner(RmsNormBackwardArgs{.forward = norm, .d_out = x, .dx = x})},
  };
  const auto add_layers = [&](const std::string& kind, const Tensor& rows, const Weight& weights) {
    calls["linear, " + kind] = planner(LinearArgs{.x = rows, .weight = weights, .out = rows});
    calls["gated_linear, " + kind] =
        planner(GatedLinearArgs{.x = rows, .w_gate = weights, .w_up = weights, .out = rows});
  };
  add_layers("many rows", x, weight);
  add_layers("one row", row, weight);
  add_layers("one row, GGUF", row, gguf);
  add_layers("one row, EXL3", row, exl3);
  calls["matmul, many rows"] = planner(MatmulArgs{.a = x, .b = weight, .out = x});
  return calls;
}

}  // namespace treadle::testing
