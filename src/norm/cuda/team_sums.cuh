// Sums over the threads of a `Team`.
#pragma once

#include <array>
#include <cstddef>

#include "cuda/lane_sum.cuh"
#include "norm/cuda/team.h"

namespace treadle::norm {

static_assert(Team::warp == cuda::warp_size);

template <size_t count>
struct WarpSums {
  float sums[count][Team::most_threads / Team::warp];
};

// `of_warps` is shared memory that no thread may still be reading.
template <size_t count>
__device__ __forceinline__ std::array<float, count> team_sums(std::array<float, count> values,
                                                              const Team& team,
                                                              WarpSums<count>& of_warps) {
#pragma unroll
  for (size_t at = 0; at < count; ++at) values[at] = cuda::lane_sum(values[at], team.size());
  if (team.size() <= Team::warp) return values;
  const uint32_t lane = threadIdx.x % Team::warp;
#pragma unroll
  for (size_t at = 0; at < count; ++at) {
    if (lane == 0) of_warps.sums[at][threadIdx.x / Team::warp] = values[at];
  }
  __syncthreads();
#pragma unroll
  for (size_t at = 0; at < count; ++at) {
    values[at] =
        cuda::lane_sum(lane < team.size() / Team::warp ? of_warps.sums[at][lane] : 0, Team::warp);
  }
  return values;
}

}  // namespace treadle::norm
