// Loading and launching kernels.
#pragma once

#include <cuda_runtime.h>

#include "cuda/runtime.h"

namespace treadle::cuda {

inline constexpr int warp_size = 32;
inline constexpr unsigned all_lanes = 0xffffffff;

// What `Device::code_version` is where the code being compiled runs. The host's pass has none.
#ifdef __CUDA_ARCH__
constexpr int compiled_version = __CUDA_ARCH__ / 10;
#else
constexpr int compiled_version = 0;
#endif

// Tells the compiler that all lanes hold this value, so that branches on it do not count as
// divergent, and what follows from it can live in the uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(all_lanes, value, 0); }

// Loads a kernel now, since the driver would otherwise do so (and may synchronise) at its first
// launch, and allows it `shared_bytes` of dynamic shared memory.
template <class... Params>
void load_kernel(void (*kernel)(Params...), int shared_bytes = 0) {
  check_status(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "load a kernel");
}

struct Grid {
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned shared_bytes = 0;
  unsigned cluster = 1;  // blocks in a cluster; sm_90 and later

  // Lets the kernel start while the one before it on the stream is finishing. The kernel must then
  // call `wait_for_previous_kernel` before it reads or writes global memory; it may prefetch.
  bool starts_early = false;
};

template <class... Params, class... Args>
void launch_kernel(void (*kernel)(Params...), const Grid& grid, const Launch& launch,
                   const Args&... args) {
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{.gridDim = grid.blocks,
                            .blockDim = grid.threads,
                            .dynamicSmemBytes = grid.shared_bytes,
                            .stream = stream_of(launch),
                            .attrs = attributes,
                            .numAttrs = 0};
  if (grid.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {grid.cluster, 1, 1};
  }
  // Code built for an older architecture lacks the wait.
  if (grid.starts_early && launch.device().code_version >= 90) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  check_status(cudaLaunchKernelEx(&config, kernel, args...), "launch a kernel");
}

// Returns once everything earlier on the stream has finished and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets a following kernel that `starts_early` be scheduled, once every block has called this.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace treadle::cuda
