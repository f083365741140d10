// The kernel table of `rope` and `rope_backward`.
#pragma once

#include "core/kernel.h"
#include "cpu/kernel_rows.h"
#include "rope/problem.h"

namespace treadle::rope {

extern const Kernel<Problem> cuda_dense;
extern const Kernel<Problem> cuda_strided;
TREADLE_DECLARE_CPU_ROWS(vector)

KernelTable<Problem> kernels();

}  // namespace treadle::rope
