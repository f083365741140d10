// The kernel table of `cache_append`.
#pragma once

#include "cache/problem.h"
#include "core/kernel.h"
#include "cpu/kernel_rows.h"

namespace treadle::cache {

extern const Kernel<Problem> cuda_dense;
extern const Kernel<Problem> cuda_strided;
TREADLE_DECLARE_CPU_ROWS(vector)

KernelTable<Problem> kernels();

}  // namespace treadle::cache
