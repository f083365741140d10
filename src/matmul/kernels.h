// The kernel table that `matmul` and `linear` share.
#pragma once

#include "core/kernel.h"
#include "matmul/problem.h"

namespace treadle::matmul {

KernelTable<Problem> kernels();

// Its rows in a CUDA build.
extern const Kernel<Problem> cublaslt;
extern const Kernel<Problem> cuda_tiled;

}  // namespace treadle::matmul
