#include "glu/kernels.h"

namespace treadle::glu {

KernelTable<Problem> kernels() { return {}; }

}  // namespace treadle::glu
