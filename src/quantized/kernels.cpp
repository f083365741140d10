#include "quantized/kernels.h"

#include <array>

#include "cpu/kernel_rows.h"

namespace treadle::quantized {

TREADLE_DECLARE_CPU_ROWS(few_rows)
TREADLE_DECLARE_CPU_ROWS(packed)

KernelTable<Problem> kernels() {
  static constexpr std::array table{
#ifdef TREADLE_WITH_CUDA
      &sm80_gguf_few_rows,        &cuda_gguf_expanded,     &sm80_exl3_few_rows, &cuda_exl3_expanded,
#endif
      TREADLE_CPU_ROWS(few_rows), TREADLE_CPU_ROWS(packed)};
  return table;
}

namespace dequantize {

TREADLE_DECLARE_CPU_ROWS(expand)

KernelTable<Problem> kernels() {
  static constexpr std::array table{
#ifdef TREADLE_WITH_CUDA
      &cuda_gguf, &cuda_exl3,
#endif
      TREADLE_CPU_ROWS(expand)};
  return table;
}

}  // namespace dequantize
}  // namespace treadle::quantized
