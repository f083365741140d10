#include "attention/kernels.h"

#include <array>

#include "attention/decode/rows.h"
#include "attention/sm80/rows.h"
#include "attention/sm90/rows.h"
#include "cpu/kernel_rows.h"

namespace treadle::attention {

TREADLE_DECLARE_CPU_ROWS(tiled)

KernelTable<Problem> kernels() {
  static constexpr std::array table{
#ifdef TREADLE_WITH_CUDA
      &sm90::mixed_d64,
      &sm90::mixed_d128,
      &sm90::mixed_d256,
      &decode::d64,
      &decode::d128,
      &decode::d256,
      &sm90::d32,
      &sm90::d64_tall,
      &sm90::d64,
      &sm90::d96_tall,
      &sm90::d96,
      &sm90::d128_tall,
      &sm90::d128,
      &sm90::d192_v128,
      &sm90::d192,
      &sm90::d256,
      &sm90::d64_general,
      &sm90::d128_general,
      &sm90::d256_general,
      &sm80::d32,
      &sm80::d64,
      &sm80::d96,
      &sm80::d128,
      &sm80::d192_v128,
      &sm80::d192,
      &sm80::d256,
      &sm80::d64_general,
      &sm80::d128_general,
      &sm80::d256_general,
      &sm80::d512_general,
      &cuda_tiled,
#endif
      TREADLE_CPU_ROWS(tiled),
  };
  return table;
}

}  // namespace treadle::attention
