#include "hadamard/kernels.h"

namespace treadle::hadamard {

KernelTable<Problem> kernels() { return {}; }

}  // namespace treadle::hadamard
