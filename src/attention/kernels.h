// Attention's kernel table.
#pragma once

#include "attention/problem.h"
#include "core/kernel.h"

namespace treadle::attention {

KernelTable<Problem> kernels();

}  // namespace treadle::attention
