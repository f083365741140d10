// The kernel table of `merge_attention_backward`.
#pragma once

#include "core/kernel.h"
#include "cpu/kernel_rows.h"
#include "merge/backward/problem.h"

namespace treadle::merge::backward {

extern const Kernel<Problem> cuda_dense;
extern const Kernel<Problem> cuda_strided;
TREADLE_DECLARE_CPU_ROWS(vector)

KernelTable<Problem> kernels();

}  // namespace treadle::merge::backward
