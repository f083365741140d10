// The derivatives of activation.h's formulas, written once for a GPU's floats and a CPU's vectors.
#pragma once

#include <numbers>

#include "core/activation.h"

namespace treadle {

// `Math` is as for `Activations`. Nothing is subtracted from 1, so both tails keep their relative
// accuracy until they underflow.
template <class Math>
class Slopes {
  using Value = typename Math::Value;
  using Forward = Activations<Math>;

 public:
  // The partial derivatives of `Activations::gated`.
  struct Partials {
    Value by_gate;
    Value by_value;
  };

  // At the corners, relu has slope 0 at 0, and a clamp has slope 1 at its limit.
  template <Activation activation>
  TREADLE_HOST_DEVICE static Partials gated(Value gate, Value value, const Gating& gating) {
    if constexpr (activation == Activation::swiglu_oai) {
      const float limit = gating.limit;
      const Point point = swish(Forward::at_most(gate, limit), gating.alpha);
      const Value clamped = Forward::at_least(Forward::at_most(value, limit), -limit);
      return {gate > limit ? Value{} : point.slope * (clamped + 1.0F),
              Math::abs(value) > limit ? Value{} : point.height};
    } else {
      const Point point = plain<activation>(gate);
      return {point.slope * value, point.height};
    }
  }

 private:
  // A function and its derivative.
  struct Point {
    Value height;
    Value slope;
  };

  // The slope is sigmoid(x) * sigmoid(-x), and one exponential gives both.
  TREADLE_HOST_DEVICE static Point sigmoid(Value x) {
    const Value odds = Math::exp2(Math::abs(x) * -Forward::log2_e);
    const Value larger = Math::inverse(1.0F + odds);
    const Value smaller = odds * larger;
    return {x < 0.0F ? smaller : larger, smaller * larger};
  }

  // Of x * share(z), where `stretch` is x times z's derivative.
  TREADLE_HOST_DEVICE static Point weighed(Value x, const Point& share, Value stretch) {
    return {Forward::weigh(x, share.height), share.height + Forward::weigh(stretch, share.slope)};
  }

  TREADLE_HOST_DEVICE static Point swish(Value x, float steepness) {
    return weighed(x, sigmoid(x * steepness), x * steepness);
  }

  TREADLE_HOST_DEVICE static Point gelu_tanh(Value x) {
    constexpr float linear = 2 * Forward::tanh_linear;
    constexpr float cubic = Forward::tanh_cubic * linear;
    return weighed(x, sigmoid(x * Math::fma(x, x * cubic, linear)),
                   x * Math::fma(x, x * (3 * cubic), linear));
  }

  TREADLE_HOST_DEVICE static Point gelu(Value x) {
    constexpr auto peak = static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
    const Value density = Math::exp2(x * x * (-Forward::log2_e / 2)) * peak;
    return weighed(x, {Forward::normal_share(x), density}, x);
  }

  template <Activation activation>
  TREADLE_HOST_DEVICE static Point plain(Value x) {
    if constexpr (activation == Activation::sigmoid) {
      return sigmoid(x);
    } else if constexpr (activation == Activation::silu) {
      return swish(x, 1);
    } else if constexpr (activation == Activation::gelu) {
      return gelu(x);
    } else if constexpr (activation == Activation::gelu_tanh) {
      return gelu_tanh(x);
    } else if constexpr (activation == Activation::gelu_quick) {
      return swish(x, 1.702F);
    } else {
      const Value height = Forward::at_least(x, 0);
      return {height, x > 0.0F ? Value{} + 1.0F : height};  // which keeps a NaN
    }
  }
};

}  // namespace treadle
