// For kernels that read much, and each chunk once.
#pragma once

#include <algorithm>

#include "core/integer.h"
#include "cuda/instructions.cuh"
#include "cuda/launch.cuh"
#include "cuda/shared_memory.h"

namespace treadle::cuda {

// ptxas can encode an illegal instruction for a copy with a cache hint (docs/hopper.md), so only
// machine code that has been run has one.
constexpr Read streaming = compiled_version == 90 ? Read::once : Read::again;

// Asks the L2 for `bytes` in whole, aligned chunks of 16. From sm_90 on.
__device__ __forceinline__ void prefetch_chunks([[maybe_unused]] const void* source,
                                                [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

// Loads in flight take room in the L1, so the kernel asks for no more shared memory than it needs.
// Otherwise, when it starts early, it inherits the small L1 of the kernel before it.
template <class... Params>
void load_streaming_kernel(void (*kernel)(Params...), int blocks_per_sm) {
  load_kernel(kernel);
  cudaFuncAttributes attributes{};
  check_status(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  const int bytes =
      blocks_per_sm * (static_cast<int>(attributes.sharedSizeBytes) + reserved_shared_bytes);
  const int percent = std::min(100, ceil_div(100 * bytes, shared_bytes_per_sm()));
  check_status(
      cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent),
      "load a kernel");
}

}  // namespace treadle::cuda
