// Sums over the lanes of a warp.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"

namespace treadle::cuda {

// Over each aligned run of `lanes` lanes, or the whole warp. All of a run get the same bits.
__device__ __forceinline__ float lane_sum(float value, uint32_t lanes) {
#pragma unroll
  for (uint32_t distance = warp_size / 2; distance > 0; distance /= 2) {
    const float other = __shfl_xor_sync(all_lanes, value, distance);
    value += distance < lanes ? other : 0;
  }
  return value;
}

}  // namespace treadle::cuda
