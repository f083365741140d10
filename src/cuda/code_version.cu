#include "cuda/runtime.h"

namespace treadle::cuda {
namespace {

// Built like every portable kernel, so the driver makes the same choice for it.
__global__ void empty_kernel() {}

}  // namespace

int code_version() {
  cudaFuncAttributes attributes{};
  check_status(cudaFuncGetAttributes(&attributes, empty_kernel), "find code for the device");
  return attributes.ptxVersion;
}

}  // namespace treadle::cuda
