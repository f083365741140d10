// Header-only C++20 over the C ABI. treadle.h says what each argument means.
//
//   const treadle::Context context;
//   treadle::attention(context, {.q = q, .k = k, .v = v, .out = out, .causal = true});
//
// The inline namespace keeps these names apart from the library's own.
#pragma once

#include "treadle/cpp/arguments.hpp"
#include "treadle/cpp/context.hpp"
#include "treadle/cpp/error.hpp"
#include "treadle/cpp/lowering.hpp"
#include "treadle/cpp/tensor.hpp"
#include "treadle/treadle.h"

namespace treadle {
inline namespace v0 {

// The kernel that a call would run, and its workspace. The tensors may have null data.
template <class Args>
treadle_plan plan(const Context& context, const Args& args) {
  detail::Views views;
  auto call = detail::lower(args, views);
  call.args.kernel = args.kernel;
  treadle_plan result{};
  result.struct_size = sizeof result;
  throw_if_failed(call.plan(context.get(), &call.args, &result));
  return result;
}

inline void attention(const Context& context, const AttentionArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void attention_probs(const Context& context, const AttentionArgs& args, Launch launch = {}) {
  detail::run(context, AttentionProbsArgs{args}, launch);
}

inline void attention_backward(const Context& context, const AttentionBackwardArgs& args,
                               Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void merge_attention(const Context& context, const MergeAttentionArgs& args,
                            Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void rope(const Context& context, const RopeArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void cache_append(const Context& context, const CacheAppendArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void matmul(const Context& context, const MatmulArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void linear(const Context& context, const LinearArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void gated_linear(const Context& context, const GatedLinearArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void dequantize(const Context& context, const DequantizeArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void hadamard(const Context& context, const HadamardArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void hadamard_pair(const Context& context, const HadamardPairArgs& args,
                          Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void hadamard_quantize(const Context& context, const HadamardQuantizeArgs& args,
                              Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void glu(const Context& context, const GluArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void gated(const Context& context, const GatedArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void rms_norm(const Context& context, const RmsNormArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void merge_attention_backward(const Context& context, const MergeAttentionBackwardArgs& args,
                                     Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void rope_backward(const Context& context, const RopeBackwardArgs& args,
                          Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void glu_backward(const Context& context, const GluBackwardArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void gated_backward(const Context& context, const GatedBackwardArgs& args,
                           Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void rms_norm_backward(const Context& context, const RmsNormBackwardArgs& args,
                              Launch launch = {}) {
  detail::run(context, args, launch);
}

}  // namespace v0
}  // namespace treadle
