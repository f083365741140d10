// The part of `cuda_tiled` that other kernels borrow. Its row loads it, on every GPU.
#pragma once

#include "attention/backward/cuda/scratch.h"
#include "core/context.h"

namespace treadle::attention::backward {

// Writes all of d_bias, if it is wanted, with each sum in a fixed order. It follows `start_pass`.
void write_d_bias_in_order(const Problem& problem, const Scratch& scratch, const Launch& launch);

}  // namespace treadle::attention::backward
