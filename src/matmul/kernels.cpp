#include "matmul/kernels.h"

#include <array>

#include "cpu/kernel_rows.h"

namespace treadle::matmul {

TREADLE_DECLARE_CPU_ROWS(few_rows)
TREADLE_DECLARE_CPU_ROWS(packed)

KernelTable<Problem> kernels() {
  static constexpr std::array table{
#ifdef TREADLE_WITH_CUDA
      &sm80_one_row,
      &sm80_few_rows,
      &sm90_thin,
      &cublaslt,
      &sm90_narrow,
      &sm90_wide,
      &cuda_staged,
      &cuda_tiled_dense,
      &cuda_tiled,
#endif
      TREADLE_CPU_ROWS(few_rows),
      TREADLE_CPU_ROWS(packed)};
  return table;
}

KernelTable<Problem> gated_kernels() {
  static constexpr std::array table{
#ifdef TREADLE_WITH_CUDA
      &sm80_one_row,
      &sm80_few_rows,
      &sm90_thin,
      &sm90_narrow,
      &sm90_wide,
      &cuda_two_step,
#endif
      TREADLE_CPU_ROWS(few_rows),
      TREADLE_CPU_ROWS(packed)};
  return table;
}

}  // namespace treadle::matmul
