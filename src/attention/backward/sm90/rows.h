// The Hopper kernels' rows of the backward pass's table. The .cu files hold their shapes.
#pragma once

#include "attention/backward/problem.h"
#include "core/kernel.h"

namespace treadle::attention::backward::sm90 {

extern const Kernel<Problem> d64, d128, d64_general, d128_general;

}  // namespace treadle::attention::backward::sm90
