// Warpgroups: four neighbouring warps that issue wgmma together and share a register budget.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"

namespace treadle::cuda::sm90 {

inline constexpr int warps_per_group = 4;
inline constexpr int warpgroup_size = warps_per_group * warp_size;

using cuda::uniform;  // wgmma and TMA take their operands from uniform registers

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }

// True in one lane of a converged warp, and always in the same one.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Returns a warpgroup's registers beyond `count` a thread to the block.
template <int count>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

// Waits until other warpgroups have returned enough for `count` registers a thread.
template <int count>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

// Whether `condition` holds in all threads of a warpgroup, which meet at that named barrier.
__device__ __forceinline__ bool all_in_warpgroup(bool condition, int barrier) {
  uint32_t all;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.and.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(all)
      : "r"(uint32_t{condition}), "r"(barrier), "n"(warpgroup_size));
  return __any_sync(all_lanes, all != 0);
}

// Returns once that many warpgroups have come to this named barrier.
template <int members>
__device__ __forceinline__ void meet(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(members * warpgroup_size));
}

// A token that goes round `members` warpgroups, starting at member 0. It uses named barriers 1 to
// `members`.
template <int members>
class Turns {
 public:
  __device__ explicit Turns(int member)
      : own_(1 + member), next_(member + 1 == members ? 1 : 2 + member) {
    if (member + 1 == members) pass();
  }

  __device__ __forceinline__ void take() const {
    if (members > 1) asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * warpgroup_size));
  }

  __device__ __forceinline__ void pass() const {
    if (members > 1) asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * warpgroup_size));
  }

 private:
  int own_;
  int next_;
};

}  // namespace treadle::cuda::sm90
