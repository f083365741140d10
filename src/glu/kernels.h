// The kernel table of `glu` and `gated`.
#pragma once

#include "core/kernel.h"
#include "glu/problem.h"

namespace treadle::glu {

extern const Kernel<Problem> cuda_dense;
extern const Kernel<Problem> cuda_interleaved;
extern const Kernel<Problem> cuda_strided;

KernelTable<Problem> kernels();

}  // namespace treadle::glu
