// The kernel table that `matmul` and `linear` share, and that of `gated_linear`. Only the second
// sees gated products, and a kernel that handles both kinds is a row of both.
#pragma once

#include "core/kernel.h"
#include "matmul/problem.h"

namespace treadle::matmul {

KernelTable<Problem> kernels();
KernelTable<Problem> gated_kernels();

// Their rows in a CUDA build.
extern const Kernel<Problem> sm80_one_row;
extern const Kernel<Problem> sm80_few_rows;
extern const Kernel<Problem> sm90_thin;
extern const Kernel<Problem> cublaslt;
extern const Kernel<Problem> sm90_narrow;
extern const Kernel<Problem> sm90_wide;
extern const Kernel<Problem> cuda_staged;
extern const Kernel<Problem> cuda_tiled_dense;
extern const Kernel<Problem> cuda_tiled;
extern const Kernel<Problem> cuda_two_step;

}  // namespace treadle::matmul
