// How the portable GPU kernels cut out into square tiles, and how a tile's sums lie in shared
// memory on their way there. Host code can check all of it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "matmul/problem.h"

namespace treadle::matmul {

struct TilePlace {
  int64_t product;
  int64_t first_row;
  int64_t first_column;
};

// Numbers the tiles down the columns of a band of rows, so that the blocks that run together share
// both of their operands in the L2.
struct TileGrid {
  static constexpr int64_t band_tiles = 16;

  TileGrid(const Problem& problem, int tile_side)
      : side(tile_side),
        row_tiles(ceil_div(problem.first.rows, side)),
        column_tiles(ceil_div(problem.first.columns, side)),
        tiles(problem.batch.count() * row_tiles * column_tiles) {}

  TREADLE_HOST_DEVICE constexpr TilePlace place(int64_t index) const {
    const int64_t in_product = index % (row_tiles * column_tiles);
    const int64_t band_start = in_product / (band_tiles * column_tiles) * band_tiles;
    const int64_t height = std::min(row_tiles - band_start, int64_t{band_tiles});
    const int64_t in_band = in_product - band_start * column_tiles;
    return {index / (row_tiles * column_tiles), (band_start + in_band % height) * side,
            in_band / height * side};
  }

  int64_t side;
  int64_t row_tiles;
  int64_t column_tiles;
  int64_t tiles;
};

// Runs of eight columns are permuted within a row, so that neither a fragment's stores, which cover
// such a run of four rows at once, nor the loads of a whole row meet in a bank.
template <int side>
struct alignas(16) SumTile {
  TREADLE_HOST_DEVICE static constexpr int offset(int row, int column) {
    return row * side + (column ^ row % 4 * 8);
  }

  float values[side * side];
};

}  // namespace treadle::matmul
