// The kernel table of `attention_probs`.
#pragma once

#include "attention/probs/problem.h"
#include "core/kernel.h"
#include "cpu/kernel_rows.h"

namespace treadle::attention::probs {

extern const Kernel<Problem> cuda_two_pass;
TREADLE_DECLARE_CPU_ROWS(vector)

KernelTable<Problem> kernels();

}  // namespace treadle::attention::probs
