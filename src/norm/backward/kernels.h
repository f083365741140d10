// The kernel table of `rms_norm_backward`.
#pragma once

#include "core/kernel.h"
#include "cpu/kernel_rows.h"
#include "norm/backward/problem.h"

namespace treadle::norm::backward {

extern const Kernel<Problem> cuda_resident;
extern const Kernel<Problem> cuda_dense;
extern const Kernel<Problem> cuda_strided;
TREADLE_DECLARE_CPU_ROWS(vector)

KernelTable<Problem> kernels();

}  // namespace treadle::norm::backward
