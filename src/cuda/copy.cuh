// Copies of 16-bit matrices from global to shared memory, by all `threads` of a block.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/instructions.cuh"
#include "cuda/swizzle.h"

namespace treadle::cuda {

// Rows [begin, end) of a tile, which may reach outside it.
struct RowRange {
  int begin;
  int end;
};

// Fills a tile element by element. Neighbouring threads read neighbouring pairs. As a function of
// its own it is compiled once, and its addresses hold no registers in its caller's loop.
template <int threads, class Tile>
__device__ __noinline__ void gather_tile(Tile& tile, const uint16_t* data, int64_t row_stride,
                                         int64_t column_stride, RowRange rows, int columns) {
  constexpr int pairs_per_row = Tile::panel_columns / 2;
  constexpr int rows_per_pass = threads / pairs_per_row;
  constexpr int passes = std::min(Tile::rows / rows_per_pass, 8);
  constexpr int rounds_per_panel = Tile::rows / (passes * rows_per_pass);
  static_assert(Tile::rows % (passes * rows_per_pass) == 0);

  // A round starts all of its loads before it waits for any.
#pragma unroll 1
  for (unsigned round = 0; round < Tile::panels * rounds_per_panel; ++round) {
    const int first_row =
        round % rounds_per_panel * passes * rows_per_pass + threadIdx.x / pairs_per_row;
    const int column =
        round / rounds_per_panel * Tile::panel_columns + threadIdx.x % pairs_per_row * 2;
    const uint16_t* next = data + first_row * row_stride + column * column_stride;
    uint32_t pairs[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass, next += rows_per_pass * row_stride) {
      const int row = first_row + pass * rows_per_pass;
      const bool has_row = row >= rows.begin && row < rows.end;
      const uint32_t low = has_row && column < columns ? __ldg(next) : 0;
      const uint32_t high = has_row && column + 1 < columns ? __ldg(next + column_stride) : 0;
      pairs[pass] = high << 16 | low;
    }
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const uint32_t offset = Tile::offset(first_row + pass * rows_per_pass, column);
      *reinterpret_cast<uint32_t*>(tile.bytes + offset) = pairs[pass];
    }
  }
}

// A window on a matrix, as high as a `Tile`, that slides down its rows. A copy reads only the rows
// that it is given and the matrix's `columns`: the rest of the tile becomes zero.
template <int threads, class Tile>
class TileReader {
 public:
  // Strides count elements.
  __device__ TileReader(const uint16_t* data, int64_t row_stride, int columns)
      : own_(data + own_row() * row_stride + own_column()),
        row_stride_(row_stride),
        own_columns_(columns - own_column()) {}

  __device__ __forceinline__ void slide(int rows) { own_ += rows * row_stride_; }

  // For a matrix with dense rows whose address, row stride and width are whole chunks, and whose
  // row stride fits an int.
  __device__ __forceinline__ void start_copy(Tile& tile, RowRange rows) const {
    constexpr int rows_per_pass = threads / chunks_per_row;
    static_assert(Tile::rows % rows_per_pass == 0);
    const uint32_t target = shared_address(&tile) + Tile::offset(own_row(), own_column());
#pragma unroll
    for (int row = 0; row < Tile::rows; row += rows_per_pass) {
      const uint16_t* next = own_ + int64_t{row} * static_cast<int>(row_stride_);
      const bool has_row = own_row() + row >= rows.begin && row < rows.end - own_row();
#pragma unroll
      for (int column = 0; column < Tile::columns; column += Tile::panel_columns) {
        start_chunk_copy(Tile::moved(target, row, column), next + column,
                         !has_row || column >= own_columns_);
      }
    }
  }

  // For any matrix.
  __device__ __forceinline__ void gather(Tile& tile, RowRange rows, int64_t column_stride) const {
    gather_tile<threads>(tile, own_ - own_row() * row_stride_ - own_column(), row_stride_,
                         column_stride, rows, own_columns_ + own_column());
  }

 private:
  static constexpr int chunks_per_row = Tile::panel_columns / chunk_columns;

  // Where this thread's first chunk lies.
  __device__ __forceinline__ static int own_row() { return threadIdx.x % threads / chunks_per_row; }
  __device__ __forceinline__ static int own_column() {
    return threadIdx.x % chunks_per_row * chunk_columns;
  }

  const uint16_t* own_;
  int64_t row_stride_;
  int own_columns_;  // from that chunk on
};

// A barrier for the block, after which every tile that it has begun to fill is whole.
__device__ __forceinline__ void finish_copies() {
  wait_for_own_copies();
  __syncthreads();
}

}  // namespace treadle::cuda
