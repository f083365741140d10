// The kernel table that `matmul` and `linear` share.
#pragma once

#include "core/kernel.h"
#include "matmul/problem.h"

namespace treadle::matmul {

KernelTable<Problem> kernels();

}  // namespace treadle::matmul
