// The kernel table of `glu_backward` and `gated_backward`.
#pragma once

#include "core/kernel.h"
#include "cpu/kernel_rows.h"
#include "glu/backward/problem.h"

namespace treadle::glu::backward {

extern const Kernel<Problem> cuda_dense;
extern const Kernel<Problem> cuda_interleaved;
extern const Kernel<Problem> cuda_strided;
TREADLE_DECLARE_CPU_ROWS(vector)

KernelTable<Problem> kernels();

}  // namespace treadle::glu::backward
