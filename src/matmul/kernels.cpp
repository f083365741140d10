#include "matmul/kernels.h"

#include <initializer_list>

namespace treadle::matmul {

KernelTable<Problem> kernels() {
  static constexpr std::initializer_list<const Kernel<Problem>*> table{
#ifdef TREADLE_WITH_CUDA
      &cublaslt,
      &cuda_tiled,
#endif
  };
  return table;
}

}  // namespace treadle::matmul
