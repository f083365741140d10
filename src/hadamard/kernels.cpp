#include "hadamard/kernels.h"

#include <initializer_list>

namespace treadle::hadamard {

KernelTable<Problem> kernels() {
  static constexpr std::initializer_list<const Kernel<Problem>*> table{
#ifdef TREADLE_WITH_CUDA
      &sm90_mma,
      &cuda_dense,
      &sm80_panels,
      &cuda_shared,
      &cuda_workspace,
#endif
      TREADLE_CPU_ROWS(vector),
  };
  return table;
}

}  // namespace treadle::hadamard
