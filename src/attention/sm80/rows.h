// The sm80 kernels' rows of attention's table. The .cu files hold their shapes.
#pragma once

#include "attention/problem.h"
#include "core/kernel.h"

namespace treadle::attention::sm80 {

extern const Kernel<Problem> d32, d64, d96, d128, d192_v128, d192, d256;
extern const Kernel<Problem> d64_general, d128_general, d256_general, d512_general;

}  // namespace treadle::attention::sm80
