// The kernel table of attention's backward pass.
#pragma once

#include "attention/backward/problem.h"
#include "core/kernel.h"

namespace treadle::attention::backward {

extern const Kernel<Problem> cuda_tiled;

KernelTable<Problem> kernels();

}  // namespace treadle::attention::backward
