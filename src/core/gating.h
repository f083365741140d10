// Reads the arguments that name an activation, for every operation that has them.
#pragma once

#include <cmath>
#include <limits>

#include "core/activation.h"
#include "core/error.h"

namespace treadle {

inline constexpr double default_gating_alpha = 1.702;
inline constexpr double default_gating_limit = 7;

inline Gating read_gating(int32_t activation, double alpha = default_gating_alpha,
                          double limit = default_gating_limit) {
  constexpr double largest = std::numeric_limits<float>::max();
  require(activation >= TREADLE_ACTIVATION_SIGMOID && activation <= TREADLE_ACTIVATION_SWIGLU_OAI,
          "activation is ", activation, ", but must be a TREADLE_ACTIVATION constant");
  // Kernels multiply it by log2(e).
  require(std::abs(alpha) <= largest / 2, "alpha is ", alpha,
          ", but must be within float32's range");
  require(limit >= 0, "limit is ", limit, ", but must be zero or more");
  return {.activation = static_cast<Activation>(activation),
          .alpha = static_cast<float>(alpha),
          .limit = static_cast<float>(limit)};
}

}  // namespace treadle
