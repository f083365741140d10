// The Hopper kernels' rows of attention's table. The .cu files hold their shapes.
#pragma once

#include "attention/problem.h"
#include "core/kernel.h"

namespace treadle::attention::sm90 {

extern const Kernel<Problem> d32, d64_tall, d64, d96_tall, d96, d128_tall, d128;
extern const Kernel<Problem> d192_v128, d192, d256;
extern const Kernel<Problem> d64_general, d128_general, d256_general;
extern const Kernel<Problem> mixed_d64, mixed_d128, mixed_d256;

}  // namespace treadle::attention::sm90
