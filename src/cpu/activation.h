// The activations on vectors.
#pragma once

#include "core/activation.h"
#include "cpu/exp.h"
#include "cpu/vector.h"

namespace treadle::cpu::inline TREADLE_ISA {

struct ActivationMath {
  using Value = Vec;

  TREADLE_INLINE static Vec fma(Vec x, Vec y, float c) { return cpu::fma(x, y, splat(c)); }
  TREADLE_INLINE static Vec abs(Vec x) { return cpu::abs(x); }
  TREADLE_INLINE static Vec exp2(Vec x) { return cpu::exp2(x); }
  TREADLE_INLINE static Vec inverse(Vec x) { return 1.0F / x; }
};

using Activations = treadle::Activations<ActivationMath>;

}  // namespace treadle::cpu::inline TREADLE_ISA
