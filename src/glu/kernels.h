// The kernel table of `glu` and `gated`.
#pragma once

#include "core/kernel.h"
#include "glu/problem.h"

namespace treadle::glu {

KernelTable<Problem> kernels();

}  // namespace treadle::glu
