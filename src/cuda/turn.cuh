// Turns pairs of channels by their angles, in a thread's registers.
#pragma once

#include "core/angles.h"
#include "cuda/convert.cuh"

namespace treadle::cuda {

// Whether `Turns<width>` can read the tables.
inline bool has_packs(const Angles& angles, int width) {
  const auto is_dense = [&](const AngleTable& table) {
    return table.pair_stride == 1 && table.position_stride % width == 0 && is_aligned(table.data);
  };
  return is_dense(angles.cos) && is_dense(angles.sin);
}

// The angles of `count` neighbouring pairs at one position.
template <int count>
class Turns {
 public:
  __device__ __forceinline__ Turns(const Angles& angles, int64_t position, int64_t pair) {
    read_floats<count>(angles.dtype, angles.cos.data, angles.cos.offset(position, pair), cos_);
    read_floats<count>(angles.dtype, angles.sin.data, angles.sin.offset(position, pair), sin_);
  }

  // Makes them the opposite angles.
  __device__ __forceinline__ void reverse() {
#pragma unroll
    for (float& sine : sin_) sine = -sine;
  }

  // Pair p is `firsts[p]` and `seconds[p]`.
  __device__ __forceinline__ void turn_halves(float* firsts, float* seconds) const {
#pragma unroll
    for (int pair = 0; pair < count; ++pair) turn(pair, firsts[pair], seconds[pair]);
  }

  // Pair p is channels 2p and 2p + 1.
  __device__ __forceinline__ void turn_neighbours(float* channels) const {
#pragma unroll
    for (int pair = 0; pair < count; ++pair) turn(pair, channels[2 * pair], channels[2 * pair + 1]);
  }

 private:
  __device__ __forceinline__ void turn(int pair, float& first, float& second) const {
    const float turned = fmaf(first, cos_[pair], -(second * sin_[pair]));
    second = fmaf(first, sin_[pair], second * cos_[pair]);
    first = turned;
  }

  float cos_[count], sin_[count];
};

}  // namespace treadle::cuda
