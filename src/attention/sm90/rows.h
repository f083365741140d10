// The Hopper kernels' rows of attention's table. Each head size has a file that holds their shapes.
#pragma once

#include "attention/problem.h"
#include "core/kernel.h"

namespace treadle::attention::sm90 {

extern const Kernel<Problem> d32, d64_tall, d64, d128_tall, d128, d256;

}  // namespace treadle::attention::sm90
