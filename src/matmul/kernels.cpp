#include "matmul/kernels.h"

namespace treadle::matmul {

KernelTable<Problem> kernels() { return {}; }

}  // namespace treadle::matmul
