#include "attention/probs/kernels.h"

#include <initializer_list>

namespace treadle::attention::probs {

KernelTable<Problem> kernels() {
  static constexpr std::initializer_list<const Kernel<Problem>*> table{
#ifdef TREADLE_WITH_CUDA
      &cuda_two_pass,
#endif
      TREADLE_CPU_ROWS(vector),
  };
  return table;
}

}  // namespace treadle::attention::probs
