#include "operations.h"

#include <cmath>
#include <cstring>

namespace treadle::testing {
namespace {

template <class Args, class Bind>
Operation describe(const char* name, void (*init)(Args*, size_t),
                   treadle_status (*plan)(treadle_context*, const Args*, treadle_plan*),
                   treadle_status (*run)(treadle_context*, const Args*, const treadle_launch*),
                   Bind bind, float (*result)(float, int64_t)) {
  return {name,
          sizeof(Args),
          [=](AnyArgs* args, size_t size) { init(reinterpret_cast<Args*>(args), size); },
          [=](AnyArgs& any, Operands& operands) {
            Args args;
            std::memcpy(&args, &any, sizeof args);
            bind(args, operands);
            std::memcpy(static_cast<void*>(&any), &args, sizeof args);
          },
          [=](treadle_context* context, const AnyArgs* args, treadle_plan* planned) {
            return plan(context, reinterpret_cast<const Args*>(args), planned);
          },
          [=](treadle_context* context, const AnyArgs* args, const treadle_launch* launch) {
            return run(context, reinterpret_cast<const Args*>(args), launch);
          },
          result};
}

void bind_attention(treadle_attention_args& args, Operands& operands) {
  args.q = args.k = args.v = operands.in({2, side, 2, 64});
  args.out = operands.out({2, side, 2, 64});
}

void bind_attention_probs(treadle_attention_probs_args& args, Operands& operands) {
  args.q = args.k = operands.in({1, side, 1, 16});
  args.out = operands.out({1, 1, side, side});
}

// Any finite number serves as the lse of a single part.
void bind_merge_attention(treadle_merge_attention_args& args, Operands& operands) {
  args.outs = operands.in({2, side, 2, 64});
  args.lses = operands.in({2, 2, side}, float32);
  args.count = 1;
  args.out = operands.out({2, side, 2, 64});
}

void bind_rope(treadle_rope_args& args, Operands& operands) {
  args.x = operands.in({2, side, 2, 64});
  args.cos = args.sin = operands.in({side, 32});
  args.out = operands.out({2, side, 2, 64});
  args.interleaved = 1;
}

void bind_cache_append(treadle_cache_append_args& args, Operands& operands) {
  args.k = args.v = operands.in({1, side / 2, side});
  args.k_cache = operands.out({1, 1, side / 2, side});
  args.v_cache = operands.out({1, 1, side / 2, side}, elements / 2);
  args.slots = operands.index_zero();
}

void bind_matmul(treadle_matmul_args& args, Operands& operands) {
  args.a = args.b = operands.in({side, side});
  args.out = operands.out({side, side});
}

void bind_linear(treadle_linear_args& args, Operands& operands) {
  args.x = args.weight = operands.in({side, side});
  args.out = operands.out({side, side});
}

void bind_gated_linear(treadle_gated_linear_args& args, Operands& operands) {
  args.x = args.w_gate = args.w_up = operands.in({side, side});
  args.out = operands.out({side, side});
  args.activation = TREADLE_ACTIVATION_RELU;
}

void bind_dequantize(treadle_dequantize_args& args, Operands& operands) {
  args.weight = operands.blocks(side, side);
  args.out = operands.out({side, side});
}

void bind_rms_norm(treadle_rms_norm_args& args, Operands& operands) {
  args.x = operands.in({side, side});
  args.weight = operands.in({side});
  args.out = operands.out({side, side});
}

void bind_hadamard(treadle_hadamard_args& args, Operands& operands) {
  args.x = operands.in({side, side});
  args.out = operands.out({side, side});
  args.block = hadamard_block;
}

void bind_hadamard_pair(treadle_hadamard_pair_args& args, Operands& operands) {
  args.x[0] = args.x[1] = operands.in({side / 2, side});
  args.out[0] = operands.out({side / 2, side});
  args.out[1] = operands.out({side / 2, side}, elements / 2);
  args.block = hadamard_block;
}

// With blocks of 4, the codes and their scales each fill half of the output.
void bind_hadamard_quantize(treadle_hadamard_quantize_args& args, Operands& operands) {
  args.x = operands.in({side, side});
  args.values = operands.out({side, side}, 0, int8);
  args.scales = operands.out({side, side / 4}, elements / 2, float32);
  args.block = 4;
}

void bind_glu(treadle_glu_args& args, Operands& operands) {
  args.x = operands.in({side, 2 * side});
  args.out = operands.out({side, side});
  args.activation = TREADLE_ACTIVATION_RELU;
}

void bind_gated(treadle_gated_args& args, Operands& operands) {
  args.gate = args.value = operands.in({side, side});
  args.out = operands.out({side, side});
  args.activation = TREADLE_ACTIVATION_RELU;
}

// d_outs fills the first half of the output, and d_lses the second.
void bind_merge_attention_backward(treadle_merge_attention_backward_args& args,
                                   Operands& operands) {
  auto& forward = operands.forward(treadle_merge_attention_args_init);
  args.forward = &forward;
  args.d_out = forward.outs = operands.in({side, side / 4, 2});
  args.d_lse = forward.lses = operands.in({side / 4, side}, float32);
  forward.count = 1;
  args.d_outs = operands.out({side, side / 4, 2});
  args.d_lses = operands.out({side / 4, side}, elements / 2, float32);
}

void bind_rope_backward(treadle_rope_backward_args& args, Operands& operands) {
  auto& forward = operands.forward(treadle_rope_args_init);
  bind_rope(forward, operands);
  args.forward = &forward;
  args.d_out = forward.x;
  args.dx = forward.out;
}

// A d_out that is parallel to x adds next to nothing to d_residual.
void bind_rms_norm_backward(treadle_rms_norm_backward_args& args, Operands& operands) {
  auto& forward = operands.forward(treadle_rms_norm_args_init);
  bind_rms_norm(forward, operands);
  args.forward = &forward;
  args.d_out = args.d_residual = forward.x;
  args.dx = forward.out;
}

void bind_glu_backward(treadle_glu_backward_args& args, Operands& operands) {
  auto& forward = operands.forward(treadle_glu_args_init);
  forward.x = operands.in({side, side});
  forward.activation = TREADLE_ACTIVATION_RELU;
  args.forward = &forward;
  args.d_out = operands.in({side, side / 2});
  args.dx = operands.out({side, side});
}

void bind_gated_backward(treadle_gated_backward_args& args, Operands& operands) {
  auto& forward = operands.forward(treadle_gated_args_init);
  args.d_out = forward.gate = forward.value = operands.in({side / 2, side});
  forward.activation = TREADLE_ACTIVATION_RELU;
  args.forward = &forward;
  args.d_gate = operands.out({side / 2, side});
  args.d_value = operands.out({side / 2, side}, elements / 2);
}

float mean(float input, int64_t /*index*/) { return input; }
float uniform(float /*input*/, int64_t /*index*/) { return 1.0F / side; }
float dot(float input, int64_t /*index*/) { return side * input * input; }
float dot_squared(float input, int64_t index) { return dot(input, index) * dot(input, index); }
float impulses(float input, int64_t index) { return index % hadamard_block == 0 ? 4 * input : 0; }
float turned(float input, int64_t index) { return index % 2 == 0 ? 0 : 2 * input * input; }
float turned_back(float input, int64_t index) { return turned(input, index + 1); }
float square(float input, int64_t /*index*/) { return input * input; }

// The input's bits read as a float16, times one of its bytes, rounded to bfloat16.
float dequantized(float input, int64_t index) {
  const int bits = bfloat16_bits(input);
  const float scale = std::ldexp(static_cast<float>(1024 + bits % 1024), bits / 1024 - 25);
  const auto code = static_cast<int8_t>(index % 2 == 0 ? bits : bits >> 8);
  const auto exact = std::bit_cast<uint32_t>(scale * static_cast<float>(code));
  return std::bit_cast<float>(exact + 0x7fff + (exact >> 16 & 1));
}

// The codes 127, 0, 0, 0 of each block and then the scales, read as if they were bfloat16.
float quantized(float input, int64_t index) {
  const uint32_t word = index < elements / 2 ? 127 : std::bit_cast<uint32_t>(2 * input / 127);
  return std::bit_cast<float>(index % 2 == 0 ? word << 16 : word);
}

}  // namespace

#define DESCRIBE(name, result)                                                                    \
  describe(#name, treadle_##name##_args_init, treadle_##name##_plan, treadle_##name, bind_##name, \
           result)

const std::vector<Operation>& operations() {
  static const std::vector all{DESCRIBE(attention, mean),
                               DESCRIBE(attention_probs, uniform),
                               DESCRIBE(merge_attention, mean),
                               DESCRIBE(rope, turned),
                               DESCRIBE(cache_append, mean),
                               DESCRIBE(matmul, dot),
                               DESCRIBE(linear, dot),
                               DESCRIBE(gated_linear, dot_squared),
                               DESCRIBE(dequantize, dequantized),
                               DESCRIBE(rms_norm, mean),
                               DESCRIBE(hadamard, impulses),
                               DESCRIBE(hadamard_pair, impulses),
                               DESCRIBE(hadamard_quantize, quantized),
                               DESCRIBE(glu, square),
                               DESCRIBE(gated, square),
                               DESCRIBE(merge_attention_backward, mean),
                               DESCRIBE(rope_backward, turned_back),
                               DESCRIBE(rms_norm_backward, mean),
                               DESCRIBE(glu_backward, square),
                               DESCRIBE(gated_backward, square)};
  return all;
}

}  // namespace treadle::testing
