// The kernel table of `linear` and `gated_linear` on quantized weights, and that of `dequantize`.
// Both formats, gated or not, meet the same table: a kernel refuses what it does not serve.
#pragma once

#include "core/kernel.h"
#include "quantized/problem.h"

namespace treadle::quantized {

KernelTable<Problem> kernels();

// Its rows in a CUDA build.
extern const Kernel<Problem> sm80_gguf_few_rows;
extern const Kernel<Problem> cuda_gguf_expanded;
extern const Kernel<Problem> sm80_exl3_few_rows;
extern const Kernel<Problem> cuda_exl3_expanded;

namespace dequantize {

KernelTable<Problem> kernels();

// Its rows in a CUDA build.
extern const Kernel<Problem> cuda_gguf;
extern const Kernel<Problem> cuda_exl3;

}  // namespace dequantize
}  // namespace treadle::quantized
