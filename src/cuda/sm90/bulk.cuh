// Copies and additions of plain runs of floats by TMA, and counters that order them between blocks.
// One thread issues each. Addresses and sizes are multiples of 16 bytes.
#pragma once

#include <cstdint>

#include "cuda/sm90/pipeline.cuh"

namespace treadle::cuda::sm90 {

// From global to shared memory. It signals its bytes to `done`.
__device__ __forceinline__ void start_bulk_load(float* target, const float* source, uint32_t bytes,
                                                Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

// From shared to global memory.
__device__ __forceinline__ void start_bulk_store(float* target, const float* source,
                                                 uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
  ptx::cp_async_bulk_commit_group();
}

// The same, adding atomically to what is there.
__device__ __forceinline__ void start_bulk_add(float* target, const float* source, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
  ptx::cp_async_bulk_commit_group();
}

// Waits until this thread's stores and additions no longer read shared memory.
__device__ __forceinline__ void wait_for_bulk_reads() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

// Waits for this thread's stores and additions, and then raises the counter to `value`.
__device__ __forceinline__ void publish_bulk_writes(unsigned* counter, unsigned value) {
  ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
  ptx::fence_proxy_async(ptx::space_global);
  asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

// Waits until the counter has reached `value`. This thread's copies then see what was published.
__device__ __forceinline__ void wait_for_counter(const unsigned* counter, unsigned value) {
  unsigned seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < value);
  ptx::fence_proxy_async(ptx::space_global);
}

}  // namespace treadle::cuda::sm90
