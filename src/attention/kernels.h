// Attention's kernel table.
#pragma once

#include "attention/problem.h"
#include "core/kernel.h"

namespace treadle::attention {

KernelTable<Problem> kernels();

// The row that serves every call on a GPU.
extern const Kernel<Problem> cuda_tiled;

}  // namespace treadle::attention
