// The activations, written once for a GPU thread's floats and for the CPU's vectors.
#pragma once

#include <cstdint>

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

}  // namespace treadle
