// The kernel table of `hadamard`, `hadamard_pair` and `hadamard_quantize`.
#pragma once

#include "core/kernel.h"
#include "cpu/kernel_rows.h"
#include "hadamard/problem.h"

namespace treadle::hadamard {

extern const Kernel<Problem> sm90_mma;
extern const Kernel<Problem> cuda_dense;
extern const Kernel<Problem> sm80_panels;
extern const Kernel<Problem> cuda_shared;
extern const Kernel<Problem> cuda_workspace;
TREADLE_DECLARE_CPU_ROWS(vector)

KernelTable<Problem> kernels();

}  // namespace treadle::hadamard
