// What the forward and the backward `cuda_tiled` do with their tiles. A thread holds one patch of
// each product.
#pragma once

#include <cstdint>

#include "attention/cuda/tiled_loads.cuh"

namespace treadle::attention::tiled {

using Patch = float[patch][patch];

// A thread's rows are neighbours, and so are its channels. Its keys are `team` apart, so that a
// team reads them from different banks.
__device__ inline int member() { return static_cast<int>(threadIdx.x % team); }
__device__ inline int own_row(int i) { return static_cast<int>(threadIdx.x / team) * patch + i; }
__device__ inline int own_key(int j) { return j * team + member(); }
__device__ inline int own_channel(int j) { return member() * patch + j; }

// scores += q k^T, over the first `channels` or a few more. Unrolled further, this loop and the
// next would spill registers.
__device__ inline void add_scores(Patch& scores, const Tile& q, const Tile& k, int channels) {
#pragma unroll 1
  for (int quad = 0; quad < ceil_div(channels, patch); ++quad) {
#pragma unroll
    for (int j = 0; j < patch; ++j) {
      const Quad key = k[own_key(j)][quad];
#pragma unroll
      for (int i = 0; i < patch; ++i) {
        const Quad query = q[own_row(i)][quad];
#pragma unroll
        for (int at = 0; at < patch; ++at) scores[i][j] += query.at[at] * key.at[at];
      }
    }
  }
}

// sums += weights v, over the first `keys` or a few more.
__device__ inline void add_values(Patch& sums, const Tile& weights, const Tile& v, int keys) {
#pragma unroll 1
  for (int quad = 0; quad < ceil_div(keys, patch); ++quad) {
#pragma unroll
    for (int at = 0; at < patch; ++at) {
      const Quad value = v[quad * patch + at][member()];
#pragma unroll
      for (int i = 0; i < patch; ++i) {
        const Quad weight = weights[own_row(i)][quad];
#pragma unroll
        for (int j = 0; j < patch; ++j) sums[i][j] += weight.at[at] * value.at[j];
      }
    }
  }
}

// Whether a block mask shows any score of a tile. Each thread looks at one patch.
__device__ inline bool shows_any(const BlockMask& mask, const QueryTile& tile, int head,
                                 int first_key, int keys) {
  const int query = tile.first_query + own_row(0);
  const int query_end = min(query + patch, tile.first_query + tile.live);
  const int key = first_key + member() * patch;
  const int key_end = min(key + patch, keys);
  return __syncthreads_or(query < query_end && key < key_end &&
                          mask.coverage(tile.batch, head, query, query_end, key, key_end) !=
                              Coverage::none) != 0;
}

__device__ inline void store(const View& view, DType dtype, int64_t index, float value) {
  if (dtype == DType::float16) {
    static_cast<cuda::Float16*>(view.data)[index] = static_cast<cuda::Float16>(value);
  } else if (dtype == DType::bfloat16) {
    static_cast<cuda::BFloat16*>(view.data)[index] = static_cast<cuda::BFloat16>(value);
  } else {
    static_cast<float*>(view.data)[index] = value;
  }
}

}  // namespace treadle::attention::tiled
