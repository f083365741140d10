#include "glu/backward/kernels.h"

#include <initializer_list>

namespace treadle::glu::backward {

KernelTable<Problem> kernels() {
  static constexpr std::initializer_list<const Kernel<Problem>*> table{
#ifdef TREADLE_WITH_CUDA
      &cuda_dense,
      &cuda_interleaved,
      &cuda_strided,
#endif
      TREADLE_CPU_ROWS(vector),
  };
  return table;
}

}  // namespace treadle::glu::backward
