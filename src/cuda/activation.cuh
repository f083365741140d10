// The activations on the GPU's special-function unit, whose results are within two ulps.
#pragma once

#include "core/activation.h"

namespace treadle::cuda {

struct ActivationMath {
  using Value = float;

  __device__ __forceinline__ static float fma(float x, float y, float c) { return fmaf(x, y, c); }
  __device__ __forceinline__ static float abs(float x) { return fabsf(x); }

  __device__ __forceinline__ static float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  __device__ __forceinline__ static float inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

using Activations = treadle::Activations<ActivationMath>;

}  // namespace treadle::cuda
