#include "attention/backward/kernels.h"

#include <initializer_list>

#include "cpu/kernel_rows.h"

namespace treadle::attention::backward {

KernelTable<Problem> kernels() {
  static constexpr std::initializer_list<const Kernel<Problem>*> table{
#ifdef TREADLE_WITH_CUDA
#endif
  };
  return table;
}

}  // namespace treadle::attention::backward
