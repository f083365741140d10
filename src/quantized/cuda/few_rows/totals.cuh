// Adds up the warps' sums for each of a block's tiles, always in one order, and writes the results.
//
// A warp gathers a tile's sums once all have put them, and before it puts the next tile's. There
// are two sets of sums, so that it can do so while others still gather.
#pragma once

#include "cuda/convert.cuh"
#include "matmul/cuda/finish.cuh"
#include "quantized/cuda/few_rows/kept.cuh"
#include "quantized/cuda/few_rows/plan.h"

namespace treadle::quantized::spans {

template <int groups>
class Totals {
 public:
  // Clears the totals, and the sums that are gathered for warps that do not exist.
  __device__ __forceinline__ Totals(const Plan& plan, uint32_t address, int warp)
      : plan_(plan),
        address_(address),
        own_sums_(address + warp * tile_bytes),
        next_slice_(warp + slices) {
#pragma unroll 1
    for (unsigned at = threadIdx.x * chunk_bytes; at < plan.ring_offset;
         at += blockDim.x * chunk_bytes) {
      *shared_at<float4>(address + at) = {};
    }
  }

  __device__ __forceinline__ void put(const float (&sums)[groups][4]) {
    set_ = plan_.set_bytes - set_;
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      shared_at<float4>(own_sums_ + set_)[group * cuda::warp_size + cuda::unhoisted_lane()] = {
          sums[group][0], sums[group][1], sums[group][2], sums[group][3]};
    }
  }

  // Adds the sums that were put last to their tile's totals, or the first time does nothing. The
  // slices of all tiles are dealt to the warps in turn.
  __device__ __forceinline__ void gather(int tile) {
#pragma unroll 1
    for (; next_slice_ < slices; next_slice_ += plan_.warps) gather_slice(tile, next_slice_);
    next_slice_ -= slices;
  }

  __device__ __forceinline__ void write(int first_row, int first_tile) const {
    const matmul::Product& product = plan_.product;
    const int first_column = first_tile * plan_.tile_columns;
    const unsigned rows = min(plan_.block_rows, static_cast<int>(product.rows) - first_row);
    const unsigned columns = plan_.block_tiles * plan_.tile_columns;
#pragma unroll 1
    for (unsigned own = threadIdx.x; own < plan_.column_writers * columns; own += blockDim.x) {
      unsigned row = own;
      const unsigned column = plan_.by_block_columns.divide(row);
      if (first_column + column >= product.columns) continue;
      const unsigned tile = product.is_gated ? column / half_lines : column / tile_lines;
      const unsigned line = column & (plan_.tile_columns - 1);
#pragma unroll 1
      for (; row < rows; row += plan_.column_writers) {
        float sum[] = {total_of(tile, line, row)};
        if (!product.epilogue.is_plain()) {
          const float up[] = {total_of(tile, line | half_lines, row)};
          matmul::finish_run(product, first_row + row, first_column + column, sum, up);
        }
        cuda::write_floats<1>(product.out.dtype, product.out.data,
                              product.out.offset(first_row + row, first_column + column), sum);
      }
    }
  }

 private:
  static constexpr int tile_sums = groups * group_sums;
  static constexpr int tile_bytes = tile_sums * sizeof(float);
  static constexpr int slice_bytes = cuda::warp_size * sizeof(float2);
  static constexpr int slices = tile_bytes / slice_bytes;

  __device__ __forceinline__ void gather_slice(int tile, int slice) const {
    const uint32_t own = address_ + slice * slice_bytes + cuda::unhoisted_lane() * sizeof(float2);
    float2& total = *shared_at<float2>(own + plan_.totals_offset + tile * tile_bytes);
    float2 sum = total;
#pragma unroll
    for (int warp = 0; warp < most_warps; ++warp) {
      if (warp > 0 && warp % gathered_warps == 0 && warp >= plan_.warps) break;
      const float2 part = *shared_at<float2>(own + set_ + warp * tile_bytes);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    total = sum;
  }

  __device__ __forceinline__ float total_of(unsigned tile, unsigned line, unsigned row) const {
    const float* const total = shared_at<float>(address_ + plan_.totals_offset) + tile * tile_sums +
                               place_of_sum(line, row);
    const bool is_split = groups == 2 && plan_.product.a.dtype == DType::float32;
    return is_split ? total[0] + total[group_sums] : total[0];
  }

  const Plan& plan_;
  uint32_t address_;
  uint32_t own_sums_;
  int next_slice_;  // that this warp gathers, counted from the first of the tile to be gathered
                    // next
  int set_ = 0;     // of the sums that were put last
};

}  // namespace treadle::quantized::spans
