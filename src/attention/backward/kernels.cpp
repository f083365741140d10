#include "attention/backward/kernels.h"

#include <initializer_list>

#include "attention/backward/sm80/rows.h"
#include "attention/backward/sm90/rows.h"
#include "cpu/kernel_rows.h"

namespace treadle::attention::backward {

TREADLE_DECLARE_CPU_ROWS(tiled)

KernelTable<Problem> kernels() {
  static constexpr std::initializer_list<const Kernel<Problem>*> table{
#ifdef TREADLE_WITH_CUDA
      &sm90::d64,
      &sm90::d128,
      &sm90::d64_general,
      &sm90::d128_general,
      &sm80::d64,
      &sm80::d128,
      &sm80::d256,
      &sm80::d64_general,
      &sm80::d128_general,
      &sm80::d256_general,
      &cuda_tiled,
#endif
      TREADLE_CPU_ROWS(tiled),
  };
  return table;
}

}  // namespace treadle::attention::backward
