// Attention's kernel table.
#pragma once

#include "attention/problem.h"
#include "core/kernel.h"

namespace treadle::attention {

KernelTable<Problem> kernels();

// Its rows in a CUDA build.
extern const Kernel<Problem> sm90_d32, sm90_d64, sm90_d128, sm90_d256, cuda_tiled;

}  // namespace treadle::attention
