// Adds up the warps' sums for each of a block's tiles, always in one order, and writes the results.
//
// A barrier stands between `put` and `gather`. There are two sets of sums, so that a warp can put
// the next tile's while others still gather.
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
  __device__ __forceinline__ Totals(const Plan& plan, uint32_t address)
      : plan_(plan), address_(address) {
    const unsigned warp = threadIdx.x / cuda::warp_size;
    const unsigned lane = threadIdx.x % cuda::warp_size;
    own_sums_ = address + warp * slot_bytes + lane * chunk_bytes;
    own_part_ = kept(address + lane / slice_lanes * slot_bytes + warp * slice_bytes +
                     lane % slice_lanes * sizeof(Part));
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
      shared_at<float4>(own_sums_ + set_)[group * cuda::warp_size] = {
          sums[group][0], sums[group][1], sums[group][2], sums[group][3]};
    }
  }

  // Adds the sums that were put last, or at first zeros, to their tile's totals.
  __device__ __forceinline__ void gather(int tile) const {
    gather_slice(own_part_, tile);
    if (plan_.warps == most_warps) return;
    const int warp = cuda::uniform(static_cast<int>(threadIdx.x / cuda::warp_size));
#pragma unroll 1
    for (int ahead = plan_.warps; warp + ahead < most_warps; ahead += plan_.warps) {
      gather_slice(own_part_ + ahead * slice_bytes, tile);
    }
  }

  __device__ __forceinline__ void write(int first_row, int first_tile) const {
    const matmul::Product& product = plan_.product;
    const int first_column = first_tile * plan_.tile_columns;
    const unsigned rows = min(plan_.block_rows, static_cast<int>(product.rows) - first_row);
    const unsigned columns = plan_.block_tiles * plan_.tile_columns;
#pragma unroll 1
    for (unsigned own = threadIdx.x; own < rows * columns; own += blockDim.x) {
      unsigned row = own;
      const unsigned column = plan_.by_block_columns.divide(row);
      if (first_column + column >= product.columns) continue;
      const unsigned tile = product.is_gated ? column / half_lines : column / tile_lines;
      const unsigned line = column & (plan_.tile_columns - 1);
      float sum[] = {total_of(tile, line, row)};
      if (!product.epilogue.is_plain()) {
        const float up[] = {total_of(tile, line | half_lines, row)};
        matmul::finish_run(product, first_row + row, first_column + column, sum, up);
      }
      cuda::write_floats<1>(product.out.dtype, product.out.data,
                            product.out.offset(first_row + row, first_column + column), sum);
    }
  }

 private:
  static constexpr int tile_sums = groups * group_sums;
  static constexpr int tile_bytes = tile_sums * sizeof(float);

  static constexpr int slot_bytes = warp_sums_bytes(groups);

  // A warp gathers a slice of the tile, so that none reaches the next barrier late.
  static constexpr int slice_bytes = tile_bytes / most_warps;
  static constexpr int slice_lanes = cuda::warp_size / gathering_lanes;
  struct alignas(groups * sizeof(float)) Part {
    float values[groups];
  };

  __device__ __forceinline__ void gather_slice(uint32_t own, int tile) const {
    const bool keeps_total = threadIdx.x % cuda::warp_size < slice_lanes;
    Part* const total = shared_at<Part>(own + plan_.totals_offset + tile * tile_bytes);
    Part parts[most_warps / gathering_lanes + 1] = {};
#pragma unroll
    for (int i = 0; i < most_warps / gathering_lanes; ++i) {
      const int first = i * gathering_lanes;
      if (i == 0 || first < plan_.warps)
        parts[i + 1] = *shared_at<Part>(own + set_ + first * slot_bytes);
    }
    if (keeps_total) parts[0] = *total;
    Part sum;
#pragma unroll
    for (int i = 0; i < groups; ++i) {
      float value = parts[0].values[i];
#pragma unroll
      for (int part = 1; part <= most_warps / gathering_lanes; ++part)
        value += parts[part].values[i];
#pragma unroll
      for (int bit = slice_lanes; bit < cuda::warp_size; bit *= 2) {
        value += __shfl_xor_sync(cuda::all_lanes, value, bit);
      }
      sum.values[i] = value;
    }
    if (keeps_total) *total = sum;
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
  uint32_t own_part_;
  int set_ = 0;  // of the sums that were put last
};

}  // namespace treadle::quantized::spans
