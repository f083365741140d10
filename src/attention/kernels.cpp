#include "attention/kernels.h"

namespace treadle::attention {

KernelTable<Problem> kernels() { return {}; }

}  // namespace treadle::attention
