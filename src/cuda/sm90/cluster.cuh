// Blocks of a cluster that read each other's shared memory.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace treadle::cuda::sm90 {

// For all threads of a cluster: returns once they have come here. A block must not exit while
// another may still read its shared memory.
__device__ __forceinline__ void meet_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same, after which each sees what the others wrote to their own shared memory. Before PTX 8.6
// that takes a fence across the GPU.
__device__ __forceinline__ void share_in_cluster() {
#if __cccl_ptx_isa >= 860
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  meet_in_cluster();
}

// What the block of that rank holds at this address of its shared memory, or zeros if the cluster
// has too few `blocks`.
__device__ __forceinline__ float4 read_from_block(uint32_t address, int rank, int blocks) {
  float4 values{};
  asm volatile(
      "{ .reg .pred exists; .reg .u32 remote;\n"
      "setp.lt.s32 exists, %5, %6;\n"
      "@exists mapa.shared::cluster.u32 remote, %4, %5;\n"
      "@exists ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "+f"(values.x), "+f"(values.y), "+f"(values.z), "+f"(values.w)
      : "r"(address), "r"(rank), "r"(blocks)
      : "memory");
  return values;
}

}  // namespace treadle::cuda::sm90
