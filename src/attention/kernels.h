// Attention's kernel table.
#pragma once

#include "attention/problem.h"
#include "core/kernel.h"

namespace treadle::attention {

KernelTable<Problem> kernels();

// Its rows in a CUDA build.
extern const Kernel<Problem> cuda_tiled;

}  // namespace treadle::attention
