#include "quantized/kernels.h"

#include <initializer_list>

#include "cpu/kernel_rows.h"

namespace treadle::quantized {

KernelTable<Problem> kernels() {
  static constexpr std::initializer_list<const Kernel<Problem>*> table{
#ifdef TREADLE_WITH_CUDA
  // GGUF
      &cuda_gguf_expanded,

  // EXL3
#endif
  };
  return table;
}

namespace dequantize {

KernelTable<Problem> kernels() {
  static constexpr std::initializer_list<const Kernel<Problem>*> table{
#ifdef TREADLE_WITH_CUDA
  // GGUF
      &cuda_gguf,

  // EXL3
#endif
  };
  return table;
}

}  // namespace dequantize
}  // namespace treadle::quantized
