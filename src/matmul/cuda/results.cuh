// Takes a block's sums from its fragments to out, through shared memory. The epilogue is then one
// short loop, and a warp's stores are whole lines.
#pragma once

#include "cuda/convert.cuh"
#include "matmul/cuda/finish.cuh"
#include "matmul/cuda/tile_grid.h"

namespace treadle::matmul {

// `column` is even.
template <int side>
__device__ __forceinline__ void put_pair(SumTile<side>& tile, int row, int column, float2 sums) {
  *reinterpret_cast<float2*>(&tile.values[tile.offset(row, column)]) = sums;
}

// For all `threads` of the block, once they have put their sums and met at a barrier.
template <int threads, int side>
__device__ __forceinline__ void write_results(const Product& product, const TilePlace& place,
                                              const SumTile<side>& tile) {
  constexpr int width = 4;
  constexpr int runs_per_row = side / width;
  const int own_column = threadIdx.x % runs_per_row * width;
  const int64_t column = place.first_column + own_column;
  const int count = static_cast<int>(min(product.columns - column, int64_t{width}));
  const int rows =
      count > 0 ? static_cast<int>(min(product.rows - place.first_row, int64_t{side})) : 0;
  const bool is_dense = count == width && product.out.column_stride == 1;

#pragma unroll 1
  for (int own_row = threadIdx.x / runs_per_row; own_row < rows;
       own_row += threads / runs_per_row) {
    const int64_t row = place.first_row + own_row;
    const auto run =
        *reinterpret_cast<const float4*>(&tile.values[tile.offset(own_row, own_column)]);
    float sums[width] = {run.x, run.y, run.z, run.w};
    finish_run(product, row, column, sums, sums);

    const Matrix out = product.out.shifted(product.out.offset(row, column));
    const uintptr_t excess =
        reinterpret_cast<uintptr_t>(out.data) & (width * size_of(out.dtype) - 1);
    if (is_dense && excess == 0) {
      cuda::write_floats<width>(out.dtype, out.data, 0, sums);
      continue;
    }
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (i < count) cuda::write_floats<1>(out.dtype, out.data, out.offset(0, i), &sums[i]);
    }
  }
}

}  // namespace treadle::matmul
