#include "attention/kernels.h"

#include <array>

#include "attention/sm90/rows.h"
#include "cpu/kernel_rows.h"

namespace treadle::attention {

TREADLE_DECLARE_CPU_ROWS(tiled)

KernelTable<Problem> kernels() {
  static constexpr std::array table{
#ifdef TREADLE_WITH_CUDA
      &sm90::d32,
      &sm90::d64_tall,
      &sm90::d64,
      &sm90::d128_tall,
      &sm90::d128,
      &sm90::d256,
      &sm90::d64_general,
      &sm90::d128_general,
      &sm90::d256_general,
      &sm80_d32,
      &sm80_d64,
      &sm80_d96,
      &sm80_d128,
      &sm80_d192_v128,
      &sm80_d192,
      &sm80_d256,
      &sm80_general_d64,
      &sm80_general_d128,
      &sm80_general_d256,
      &sm80_general_d512,
      &sm80_d64_k128,
      &sm80_d64_b3,
      &sm80_d64_k128_s2,
      &sm80_d128_k32_s2,
      &sm80_d128_s2,
      &cuda_tiled,
#endif
      TREADLE_CPU_ROWS(tiled),
  };
  return table;
}

}  // namespace treadle::attention
