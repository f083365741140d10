// The kernel table of `glu` and `gated`.
#pragma once

#include "core/kernel.h"
#include "cpu/kernel_rows.h"
#include "glu/problem.h"

namespace treadle::glu {

extern const Kernel<Problem> cuda_dense;
extern const Kernel<Problem> cuda_interleaved;
extern const Kernel<Problem> cuda_strided;
TREADLE_DECLARE_CPU_ROWS(vector)

KernelTable<Problem> kernels();

}  // namespace treadle::glu
