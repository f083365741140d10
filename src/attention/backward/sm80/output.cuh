// How a warp's patches of dq, dk and dv leave its registers.
#pragma once

#include <cstdint>

#include "attention/backward/cuda/passes.h"
#include "attention/backward/sm80/patches.cuh"
#include "attention/backward/sm80/work.cuh"

namespace treadle::attention::backward::sm80 {

// Atomic additions that return nothing, so that no thread waits for them.
__device__ __forceinline__ void add_to_global(float* target, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(value) : "memory");
}

// From sm_90 on.
__device__ __forceinline__ void add_to_global(float* target, const float (&values)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

// A patch of dq is transposed, so that eight lanes hold neighbouring channels and fill a sector.
// From sm_90 on a lane adds four of its channels at once, which must then be neighbours too.
TREADLE_HOST_DEVICE constexpr SumOrder sum_order(int code_version) {
  return code_version >= 90 ? SumOrder::by_eights : SumOrder::natural;
}

// Adds a patch to `rows` rows of `width` floats. `target` is its first channel of its first query.
// The rows after those get -0, which changes no bit, since a branch for each would cost more.
template <int width, SumOrder order, Patch patch>
__device__ __forceinline__ void add_to_sums(PatchSums<patch>& sums, float* target, int rows) {
  static_assert(patch.rows % 32 == 0 && patch.columns <= Scratch::spare_rows);
  if (rows <= 0) return;
  const int own_query = 2 * cuda::lane_in_quad();
  float* const own =
      target + own_query * width + cuda::fragment_row(0) * (order == SumOrder::natural ? 1 : 4);
#pragma unroll
  for (int i = 0; i < patch.columns / cuda::quad_size; ++i) {
    const int query = i / 2 * 8 + i % 2;
    const bool exists = query < rows - own_query;
#pragma unroll
    for (int channel = 0; channel < patch.rows; channel += 32) {
      auto* const strips = sums.strips + channel / cuda::fragment_rows;
      float values[] = {strips[0](0, i), strips[0](1, i), strips[1](0, i), strips[1](1, i)};
#pragma unroll
      for (float& value : values) value = exists ? value : -0.0F;
      float* const first = own + query * width + channel;
      if constexpr (order == SumOrder::natural) {
#pragma unroll
        for (int j = 0; j < 4; ++j) add_to_global(first + 8 * j, values[j]);
      } else {
        add_to_global(first, values);
      }
    }
  }
}

// Writes the first rows and channels of a tile element by element, for the whole block.
template <int threads, class Tile>
__device__ __noinline__ void scatter_tile(const Tile& tile, uint16_t* target, const View& view,
                                          int rows, int channels) {
#pragma unroll 1
  for (int row = threadIdx.x / cuda::warp_size; row < rows; row += threads / cuda::warp_size) {
#pragma unroll 1
    for (int channel = threadIdx.x % cuda::warp_size; channel < channels;
         channel += cuda::warp_size) {
      target[row * view.row_stride + channel * view.channel_stride] =
          *reinterpret_cast<const uint16_t*>(tile.bytes + Tile::offset(row, channel));
    }
  }
}

// A block's tile of dk or dv.
struct KeyGradient {
  const View& view;
  int channels;
  bool in_chunks;
  float factor;

  // For the whole block. Rows that are not in chunks go by way of `spare`.
  template <class Element, Shape shape>
  __device__ __forceinline__ void write(PatchSums<shape.dk>& sums, Origin at, const Work& work,
                                        typename Shared<shape>::ByKey& spare) const {
    const Rows rows = work.tile.keys;
    Element* const target = view.at<Element>(work.tile.batch, rows.first, work.kv_head);
    const bool scatters = shape.general && !in_chunks;
    if (scatters) __syncthreads();
#pragma unroll
    for (int strip = 0; strip < sums.count; ++strip) {
      const int row = at.row + strip * cuda::fragment_rows;
      cuda::Operand<Element, shape.dk.columns> rounded;
      sums.strips[strip].scale_rows({factor, factor});
      rounded.round_from(sums.strips[strip]);
      if (scatters) {
        store_strip(spare, rounded, {row, at.column});
      } else {
        cuda::store_rows(rounded, target + row * view.row_stride + at.column, view.row_stride,
                         rows.count - row, channels - at.column);
      }
    }
    if (!scatters) return;
    __syncthreads();
    scatter_tile<shape.threads()>(spare, reinterpret_cast<uint16_t*>(target), view, rows.count,
                                  channels);
  }
};

}  // namespace treadle::attention::backward::sm80
