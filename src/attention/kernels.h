// Attention's kernel table.
#pragma once

#include "attention/problem.h"
#include "core/kernel.h"

namespace treadle::attention {

KernelTable<Problem> kernels();

// The row that serves every call on a GPU.
extern const Kernel<Problem> cuda_tiled;

// The rows on mma.sync.
extern const Kernel<Problem> sm80_d32, sm80_d64, sm80_d96, sm80_d128, sm80_d192_v128, sm80_d192,
    sm80_d256;
extern const Kernel<Problem> sm80_general_d64, sm80_general_d128, sm80_general_d256,
    sm80_general_d512;
extern const Kernel<Problem> sm80_d64_k128, sm80_d64_b3, sm80_d64_k128_s2, sm80_d128_k32_s2,
    sm80_d128_s2;

}  // namespace treadle::attention
