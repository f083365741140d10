#include "attention/kernels.h"

#include <array>

#include "cpu/kernel_rows.h"

namespace treadle::attention {

TREADLE_DECLARE_CPU_ROWS(tiled)

KernelTable<Problem> kernels() {
  static constexpr std::array table{
#ifdef TREADLE_WITH_CUDA
      &cuda_tiled,
#endif
      TREADLE_CPU_ROWS(tiled),
  };
  return table;
}

}  // namespace treadle::attention
