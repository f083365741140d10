// The activations, written once for a GPU thread's floats and for the CPU's vectors.
#pragma once

#include <cstdint>
#include <numbers>

#include "core/integer.h"
#include "treadle/treadle.h"

namespace treadle {

enum class Activation : uint8_t {
  sigmoid = TREADLE_ACTIVATION_SIGMOID,
  silu = TREADLE_ACTIVATION_SILU,
  gelu = TREADLE_ACTIVATION_GELU,
  gelu_tanh = TREADLE_ACTIVATION_GELU_TANH,
  gelu_quick = TREADLE_ACTIVATION_GELU_QUICK,
  relu = TREADLE_ACTIVATION_RELU,
  swiglu_oai = TREADLE_ACTIVATION_SWIGLU_OAI,
};

// How a gate and a value are combined.
struct Gating {
  Activation activation = Activation::sigmoid;
  float alpha = 0;  // of swiglu_oai
  float limit = 0;  // of swiglu_oai
};

// `Math` names a `Value`, which is a float or a vector of them, and supplies:
//   fma(x, y, c) x * y + c, for a float c
//   abs(x)
//   exp2(x)      infinity where the result overflows, and zero where it underflows
//   inverse(x)   1 / x, for x from 1 to infinity
// A comparison with NaN is false, and each choice below then keeps the NaN.
template <class Math>
struct Activations {
  using Value = typename Math::Value;
  static constexpr float log2_e = std::numbers::log2e_v<float>;

  TREADLE_HOST_DEVICE static Value at_most(Value x, float most) { return x > most ? most : x; }
  TREADLE_HOST_DEVICE static Value at_least(Value x, float least) { return x < least ? least : x; }

  // x * share, where a share of zero also cancels an infinite x.
  TREADLE_HOST_DEVICE static Value weigh(Value x, Value share) {
    return share == 0.0F ? share : x * share;
  }

  // 1 / (1 + 2^exponent)
  TREADLE_HOST_DEVICE static Value logistic(Value exponent) {
    return Math::inverse(1.0F + Math::exp2(exponent));
  }

  TREADLE_HOST_DEVICE static Value swish(Value x, float slope) {
    return weigh(x, logistic(x * (-slope * log2_e)));
  }

  static constexpr float tanh_linear = 0.7978845608F;  // sqrt(2 / pi)
  static constexpr float tanh_cubic = 0.044715F;       // relative to that

  // (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel for negative z.
  TREADLE_HOST_DEVICE static Value gelu_tanh(Value x) {
    constexpr float linear = -2 * tanh_linear * log2_e;
    constexpr float cubic = tanh_cubic * linear;
    return weigh(x, logistic(x * Math::fma(x, x * cubic, linear)));
  }

  // The normal distribution's tail beyond |x| is exp(-x^2 / 2) times a polynomial in
  // t = 1 / (1 + 5 |x| / 16). This minimax fit has a relative error of 2.1e-7 until the tail
  // underflows, whereas 1 + erf(x) has lost every digit by x = -6.
  TREADLE_HOST_DEVICE static Value normal_share(Value x) {
    const Value t = Math::inverse(Math::fma(Math::abs(x), Value{} + 0.3125F, 1));
    Value fit = Math::fma(t, Value{} + 0.0352588438F, -0.135502115F);
    fit = Math::fma(fit, t, 0.139816695F);
    fit = Math::fma(fit, t, -0.004001444F);
    fit = Math::fma(fit, t, 0.105112094F);
    fit = Math::fma(fit, t, 0.10976486F);
    fit = Math::fma(fit, t, 0.124887754F);
    fit = Math::fma(fit, t, 0.124663414F);
    const Value tail = fit * t * Math::exp2(x * x * (-log2_e / 2));
    return x < 0.0F ? tail : 1.0F - tail;
  }

  TREADLE_HOST_DEVICE static Value gelu(Value x) { return weigh(x, normal_share(x)); }

  template <Activation activation>
  TREADLE_HOST_DEVICE static Value gated(Value gate, Value value, const Gating& gating) {
    if constexpr (activation == Activation::sigmoid) {
      return logistic(gate * -log2_e) * value;
    } else if constexpr (activation == Activation::silu) {
      return swish(gate, 1) * value;
    } else if constexpr (activation == Activation::gelu) {
      return gelu(gate) * value;
    } else if constexpr (activation == Activation::gelu_tanh) {
      return gelu_tanh(gate) * value;
    } else if constexpr (activation == Activation::gelu_quick) {
      return swish(gate, 1.702F) * value;
    } else if constexpr (activation == Activation::relu) {
      return at_least(gate, 0) * value;
    } else {
      const Value clamped = at_least(at_most(value, gating.limit), -gating.limit);
      return swish(at_most(gate, gating.limit), gating.alpha) * (clamped + 1.0F);
    }
  }
};

// Calls `visit.template operator()<activation>()`.
template <class Visitor>
TREADLE_HOST_DEVICE void with_activation(Activation activation, const Visitor& visit) {
  using enum Activation;
  switch (activation) {
    case sigmoid: return visit.template operator()<sigmoid>();
    case silu: return visit.template operator()<silu>();
    case gelu: return visit.template operator()<gelu>();
    case gelu_tanh: return visit.template operator()<gelu_tanh>();
    case gelu_quick: return visit.template operator()<gelu_quick>();
    case relu: return visit.template operator()<relu>();
    case swiglu_oai: return visit.template operator()<swiglu_oai>();
  }
}

}  // namespace treadle
