// Sums and other reductions over the lanes of a warp.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"

namespace treadle::cuda {

// Over each aligned run of `lanes` lanes, all of which get the same bits.
template <int lanes, class Combine>
__device__ __forceinline__ float reduce_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  return value;
}

template <int lanes>
__device__ __forceinline__ float lane_sum(float value) {
  return reduce_lanes<lanes>(value, [](float a, float b) { return a + b; });
}

// For a length of run that only the launch knows. One beyond a warp means the whole warp.
__device__ __forceinline__ float lane_sum(float value, uint32_t lanes) {
#pragma unroll
  for (uint32_t distance = warp_size / 2; distance > 0; distance /= 2) {
    const float other = __shfl_xor_sync(all_lanes, value, distance);
    value += distance < lanes ? other : 0;
  }
  return value;
}

}  // namespace treadle::cuda
