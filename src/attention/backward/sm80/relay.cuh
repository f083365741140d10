// Puts the additions to dq in a fixed order, for deterministic calls.
//
// A warp adds to the same patch of a step's sums as the warps of its number in the other blocks. It
// does so only after that warp of the sequence's previous tile of keys, which has waited likewise.
// Blocks draw their jobs in the order in which they start, so that one has started: no deadlock.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "attention/backward/sm80/work.cuh"

namespace treadle::attention::backward::sm80 {

// The first of `Scratch::counters` gives out the jobs.
__device__ __forceinline__ unsigned draw_job(const Scratch& scratch) {
  return atomicAdd(scratch.counters, 1);
}

// Then each job has a counter for each warp: the step before which it and all earlier tiles have
// made every addition that a later tile could wait for.
template <int warps>
class Relay {
 public:
  static int64_t counters_for(int64_t jobs) { return 1 + jobs * warps; }

  __device__ Relay(const Scratch& scratch, const Work& work)
      : own_(scratch.counters + 1 + (int64_t{work.place} * warps + threadIdx.x / cuda::warp_size)),
        first_shared_(work.steps.first_shared) {}

  __device__ __forceinline__ void wait_for(int step) const {
    if (step < first_shared_) return;
    const Counter previous(own_[-warps]);
    const auto is_behind = [&] {
      return previous.load(::cuda::memory_order_acquire) <= static_cast<unsigned>(step);
    };
    while (__any_sync(cuda::all_lanes, is_behind())) {
    }
  }

  // Follows `wait_for(step)` and the warp's additions.
  __device__ __forceinline__ void pass_on(int step) const { publish(step + 1); }

  // Every job ends with this, whatever its tile: with bad offsets, any other may be waiting for it.
  __device__ __forceinline__ void finish(int end) const {
    wait_for(end - 1);
    publish(~0U);
  }

 private:
  using Counter = ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device>;

  __device__ __forceinline__ void publish(unsigned steps) const {
    __syncwarp();
    if (threadIdx.x % cuda::warp_size == 0)
      Counter(*own_).store(steps, ::cuda::memory_order_release);
  }

  unsigned* own_;
  int first_shared_;
};

}  // namespace treadle::attention::backward::sm80
