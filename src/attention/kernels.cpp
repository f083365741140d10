#include "attention/kernels.h"

#include <array>

#include "cpu/kernel_rows.h"

namespace treadle::attention {

TREADLE_DECLARE_CPU_ROWS(tiled)

KernelTable<Problem> kernels() {
  static constexpr std::array table{
#ifdef TREADLE_WITH_CUDA
      &sm90_d32,
      &sm90_d64,
      &sm90_d128,
      &sm90_d256,
      &cuda_tiled,
#endif
      TREADLE_CPU_ROWS(tiled),
  };
  return table;
}

}  // namespace treadle::attention
