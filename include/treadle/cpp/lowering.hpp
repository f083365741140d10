// Turns each operation's arguments into its C call. No part of the interface.
#pragma once

#include <any>
#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "treadle/cpp/arguments.hpp"
#include "treadle/cpp/context.hpp"
#include "treadle/cpp/error.hpp"
#include "treadle/cpp/tensor.hpp"
#include "treadle/treadle.h"

namespace treadle {
inline namespace v0 {
namespace detail {

// Holds the C views of one call's tensors.
class Views {
 public:
  const treadle_tensor* operator()(const Tensor& tensor) {
    return tensor ? &(views_.at(count_++) = tensor.view()) : nullptr;
  }

  treadle_quantization operator()(const Quantization& given) {
    return {(*this)(given.scales), static_cast<int32_t>(given.format), given.rotated ? 1 : 0};
  }

  const treadle_tensor* operator()(const std::vector<Tensor>& tensors) {
    std::vector<treadle_tensor>& list = lists_.emplace_back();
    for (const Tensor& tensor : tensors) list.push_back(tensor.view());
    return list.data();
  }

  // Of these two, the one that a weight is not gives null.
  const treadle_tensor* dense(const Weight& weight) {
    const auto* tensor = std::get_if<Tensor>(&weight);
    return tensor != nullptr ? (*this)(*tensor) : nullptr;
  }

  const treadle_quantized_weight* quantized(const Weight& weight) {
    if (std::holds_alternative<Tensor>(weight)) return nullptr;
    treadle_quantized_weight& lowered = weights_.at(weight_count_++);
    lowered.struct_size = sizeof lowered;
    if (const auto* gguf = std::get_if<GgufWeight>(&weight)) {
      lowered.format = TREADLE_WEIGHT_GGUF;
      lowered.type = static_cast<int32_t>(gguf->type);
      lowered.data = (*this)(gguf->blocks);
      return &lowered;
    }
    const auto& exl3 = std::get<Exl3Weight>(weight);
    lowered.format = TREADLE_WEIGHT_EXL3;
    lowered.type = static_cast<int32_t>(exl3.codebook);
    lowered.data = (*this)(exl3.trellis);
    lowered.suh = (*this)(exl3.suh);
    lowered.svh = (*this)(exl3.svh);
    lowered.out_features = exl3.out_features;
    lowered.in_features = exl3.in_features;
    lowered.multiplier = exl3.multiplier;
    return &lowered;
  }

  // The forward call of a backward pass.
  template <class Args>
  const Args* keep(const Args& forward) {
    return &forward_.emplace<Args>(forward);
  }

 private:
  std::any forward_;
  std::array<treadle_tensor, 28> views_{};
  size_t count_ = 0;
  std::vector<std::vector<treadle_tensor>> lists_;
  std::array<treadle_quantized_weight, 2> weights_{};
  size_t weight_count_ = 0;
};

// An operation's C arguments, with its entry points.
template <class Args>
struct Call {
  Call(void (*init)(Args*, size_t),
       treadle_status (*plan_entry)(treadle_context*, const Args*, treadle_plan*),
       treadle_status (*run_entry)(treadle_context*, const Args*, const treadle_launch*))
      : plan(plan_entry), run(run_entry) {
    init(&args, sizeof args);
  }

  Args args{};
  treadle_status (*plan)(treadle_context*, const Args*, treadle_plan*);
  treadle_status (*run)(treadle_context*, const Args*, const treadle_launch*);
};

inline auto lower(const AttentionArgs& given, Views& view) {
  Call call(treadle_attention_args_init, treadle_attention_plan, treadle_attention);
  call.args.q = view(given.q);
  call.args.k = view(given.k);
  call.args.v = view(given.v);
  call.args.out = view(given.out);
  call.args.lse = view(given.lse);
  call.args.cu_seqlens_q = view(given.cu_seqlens_q);
  call.args.cu_seqlens_k = view(given.cu_seqlens_k);
  call.args.scale = given.scale.value_or(call.args.scale);
  call.args.causal = given.causal ? 1 : 0;
  call.args.align = static_cast<int32_t>(given.align);
  call.args.window_left = given.window_left;
  call.args.window_right = given.window_right;
  call.args.q_offset = given.q_offset;
  call.args.k_offset = given.k_offset;
  call.args.q_lengths = view(given.q_lengths);
  call.args.kv_lengths = view(given.kv_lengths);
  call.args.kv_starts = view(given.kv_starts);
  call.args.softcap = given.softcap;
  call.args.alibi_slopes = view(given.alibi_slopes);
  call.args.bias = view(given.bias);
  call.args.mask = view(given.mask);
  call.args.block_mask = view(given.block_mask);
  call.args.block_size[0] = given.block_size[0];
  call.args.block_size[1] = given.block_size[1];
  call.args.sinks = view(given.sinks);
  call.args.dropout = given.dropout;
  call.args.seed = given.seed;
  call.args.seed_tensor = view(given.seed_tensor);
  call.args.out_dtype = given.out_dtype;
  call.args.page_table = view(given.page_table);
  call.args.k_quantization = view(given.k_quantization);
  call.args.v_quantization = view(given.v_quantization);
  call.args.num_splits = given.num_splits;
  call.args.batch_invariant = given.batch_invariant ? 1 : 0;
  call.args.deterministic = given.deterministic ? 1 : 0;
  return call;
}

inline auto lower(const AttentionProbsArgs& given, Views& view) {
  Call call(treadle_attention_probs_args_init, treadle_attention_probs_plan,
            treadle_attention_probs);
  call.args = lower(static_cast<const AttentionArgs&>(given), view).args;
  return call;
}

inline auto lower(const AttentionBackwardArgs& given, Views& view) {
  Call call(treadle_attention_backward_args_init, treadle_attention_backward_plan,
            treadle_attention_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.d_lse = view(given.d_lse);
  call.args.dq = view(given.dq);
  call.args.dk = view(given.dk);
  call.args.dv = view(given.dv);
  call.args.d_bias = view(given.d_bias);
  call.args.d_sinks = view(given.d_sinks);
  return call;
}

inline auto lower(const MergeAttentionArgs& given, Views& view) {
  if (given.outs.size() != given.lses.size()) {
    throw Error(TREADLE_INVALID_VALUE, "merge_attention: outs and lses differ in length");
  }
  Call call(treadle_merge_attention_args_init, treadle_merge_attention_plan,
            treadle_merge_attention);
  call.args.outs = view(given.outs);
  call.args.lses = view(given.lses);
  call.args.count = static_cast<int64_t>(given.outs.size());
  call.args.out = view(given.out);
  call.args.lse = view(given.lse);
  return call;
}

inline auto lower(const RopeArgs& given, Views& view) {
  Call call(treadle_rope_args_init, treadle_rope_plan, treadle_rope);
  call.args.x = view(given.x);
  call.args.cos = view(given.cos);
  call.args.sin = view(given.sin);
  call.args.positions = view(given.positions);
  call.args.out = view(given.out);
  call.args.interleaved = given.interleaved ? 1 : 0;
  return call;
}

inline auto lower(const CacheAppendArgs& given, Views& view) {
  Call call(treadle_cache_append_args_init, treadle_cache_append_plan, treadle_cache_append);
  call.args.k = view(given.k);
  call.args.v = view(given.v);
  call.args.k_cache = view(given.k_cache);
  call.args.v_cache = view(given.v_cache);
  call.args.slots = view(given.slots);
  call.args.q = view(given.q);
  call.args.cos = view(given.cos);
  call.args.sin = view(given.sin);
  call.args.positions = view(given.positions);
  call.args.k_quantization = view(given.k_quantization);
  call.args.v_quantization = view(given.v_quantization);
  call.args.interleaved = given.interleaved ? 1 : 0;
  return call;
}

inline auto lower(const MatmulArgs& given, Views& view) {
  Call call(treadle_matmul_args_init, treadle_matmul_plan, treadle_matmul);
  call.args.a = view(given.a);
  call.args.b = view(given.b);
  call.args.bias = view(given.bias);
  call.args.out = view(given.out);
  call.args.alpha = given.alpha;
  call.args.beta = given.beta;
  call.args.activation = static_cast<int32_t>(given.activation);
  call.args.precision = static_cast<int32_t>(given.precision);
  return call;
}

inline auto lower(const LinearArgs& given, Views& view) {
  Call call(treadle_linear_args_init, treadle_linear_plan, treadle_linear);
  call.args.x = view(given.x);
  call.args.weight = view.dense(given.weight);
  call.args.quantized_weight = view.quantized(given.weight);
  call.args.bias = view(given.bias);
  call.args.out = view(given.out);
  call.args.precision = static_cast<int32_t>(given.precision);
  return call;
}

inline auto lower(const GatedLinearArgs& given, Views& view) {
  Call call(treadle_gated_linear_args_init, treadle_gated_linear_plan, treadle_gated_linear);
  call.args.x = view(given.x);
  call.args.w_gate = view.dense(given.w_gate);
  call.args.w_up = view.dense(given.w_up);
  call.args.quantized_gate = view.quantized(given.w_gate);
  call.args.quantized_up = view.quantized(given.w_up);
  call.args.out = view(given.out);
  call.args.activation = static_cast<int32_t>(given.activation);
  call.args.precision = static_cast<int32_t>(given.precision);
  call.args.alpha = given.alpha.value_or(call.args.alpha);
  call.args.limit = given.limit.value_or(call.args.limit);
  return call;
}

inline auto lower(const DequantizeArgs& given, Views& view) {
  Call call(treadle_dequantize_args_init, treadle_dequantize_plan, treadle_dequantize);
  call.args.weight = view.quantized(given.weight);
  call.args.out = view(given.out);
  call.args.rotated = given.rotated ? 1 : 0;
  return call;
}

inline auto lower(const HadamardArgs& given, Views& view) {
  Call call(treadle_hadamard_args_init, treadle_hadamard_plan, treadle_hadamard);
  call.args.x = view(given.x);
  call.args.pre = view(given.pre);
  call.args.post = view(given.post);
  call.args.out = view(given.out);
  call.args.block = given.block;
  call.args.scale = given.scale;
  call.args.base = view(given.base);
  call.args.transpose = given.transpose ? 1 : 0;
  return call;
}

inline auto lower(const HadamardPairArgs& given, Views& view) {
  Call call(treadle_hadamard_pair_args_init, treadle_hadamard_pair_plan, treadle_hadamard_pair);
  for (size_t side = 0; side < 2; ++side) {
    call.args.x[side] = view(given.x[side]);
    call.args.pre[side] = view(given.pre[side]);
    call.args.post[side] = view(given.post[side]);
    call.args.out[side] = view(given.out[side]);
  }
  call.args.block = given.block;
  call.args.scale = given.scale;
  call.args.base = view(given.base);
  call.args.transpose = given.transpose ? 1 : 0;
  return call;
}

inline auto lower(const HadamardQuantizeArgs& given, Views& view) {
  Call call(treadle_hadamard_quantize_args_init, treadle_hadamard_quantize_plan,
            treadle_hadamard_quantize);
  call.args.x = view(given.x);
  call.args.pre = view(given.pre);
  call.args.values = view(given.values);
  call.args.scales = view(given.scales);
  call.args.block = given.block;
  return call;
}

inline auto lower(const GluArgs& given, Views& view) {
  Call call(treadle_glu_args_init, treadle_glu_plan, treadle_glu);
  call.args.x = view(given.x);
  call.args.out = view(given.out);
  call.args.dim = given.dim;
  call.args.activation = static_cast<int32_t>(given.activation);
  call.args.gate = static_cast<int32_t>(given.gate);
  call.args.alpha = given.alpha.value_or(call.args.alpha);
  call.args.limit = given.limit.value_or(call.args.limit);
  return call;
}

inline auto lower(const GatedArgs& given, Views& view) {
  Call call(treadle_gated_args_init, treadle_gated_plan, treadle_gated);
  call.args.gate = view(given.gate);
  call.args.value = view(given.value);
  call.args.out = view(given.out);
  call.args.activation = static_cast<int32_t>(given.activation);
  call.args.alpha = given.alpha.value_or(call.args.alpha);
  call.args.limit = given.limit.value_or(call.args.limit);
  return call;
}

inline auto lower(const RmsNormArgs& given, Views& view) {
  Call call(treadle_rms_norm_args_init, treadle_rms_norm_plan, treadle_rms_norm);
  call.args.x = view(given.x);
  call.args.weight = view(given.weight);
  call.args.residual = view(given.residual);
  call.args.out = view(given.out);
  call.args.eps = given.eps.value_or(call.args.eps);
  call.args.weight_offset = given.weight_offset;
  return call;
}

inline auto lower(const MergeAttentionBackwardArgs& given, Views& view) {
  const size_t count = given.forward.outs.size();
  if (given.d_outs.size() != count || given.d_lses.size() != count) {
    throw Error(TREADLE_INVALID_VALUE,
                "merge_attention_backward: d_outs and d_lses must be as long as outs");
  }
  Call call(treadle_merge_attention_backward_args_init, treadle_merge_attention_backward_plan,
            treadle_merge_attention_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.d_lse = view(given.d_lse);
  call.args.d_outs = view(given.d_outs);
  call.args.d_lses = view(given.d_lses);
  return call;
}

inline auto lower(const RopeBackwardArgs& given, Views& view) {
  Call call(treadle_rope_backward_args_init, treadle_rope_backward_plan, treadle_rope_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.dx = view(given.dx);
  return call;
}

inline auto lower(const GluBackwardArgs& given, Views& view) {
  Call call(treadle_glu_backward_args_init, treadle_glu_backward_plan, treadle_glu_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.dx = view(given.dx);
  return call;
}

inline auto lower(const GatedBackwardArgs& given, Views& view) {
  Call call(treadle_gated_backward_args_init, treadle_gated_backward_plan, treadle_gated_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.d_gate = view(given.d_gate);
  call.args.d_value = view(given.d_value);
  return call;
}

inline auto lower(const RmsNormBackwardArgs& given, Views& view) {
  Call call(treadle_rms_norm_backward_args_init, treadle_rms_norm_backward_plan,
            treadle_rms_norm_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.d_residual = view(given.d_residual);
  call.args.dx = view(given.dx);
  call.args.d_weight = view(given.d_weight);
  return call;
}

template <class Args>
void run(const Context& context, const Args& args, const Launch& launch) {
  Views views;
  auto call = lower(args, views);
  call.args.kernel = args.kernel;
  const treadle_launch c_launch{sizeof c_launch, launch.stream, launch.workspace,
                                launch.workspace_bytes};
  throw_if_failed(call.run(context.get(), &call.args, &c_launch));
}

}  // namespace detail
}  // namespace v0
}  // namespace treadle
