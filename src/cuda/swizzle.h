// How a matrix of 16-bit elements lies in shared memory for ldmatrix, TMA and wgmma.
#pragma once

#include <cstdint>

#include "core/integer.h"

namespace treadle::cuda {

// The elements in 16 bytes, which is what a lane copies at once and a row of ldmatrix.
inline constexpr int chunk_columns = 8;

// The matrix is cut into panels of 64 or 32 columns, each stored row by row. Within eight rows the
// chunks are permuted, so that a column of chunks touches every bank once.
template <int row_count, int column_count>
struct alignas(1024) SwizzledTile {
  static constexpr int rows = row_count;
  static constexpr int columns = column_count;
  static constexpr int panel_columns = columns % 64 == 0 ? 64 : 32;
  static constexpr int panels = columns / panel_columns;
  static constexpr int row_bytes = 2 * panel_columns;
  static constexpr int panel_bytes = rows * row_bytes;
  static_assert(columns % 32 == 0);
  static_assert(panel_bytes % 1024 == 0, "the permutation follows address bits 7 to 9");

  TREADLE_HOST_DEVICE static constexpr uint32_t offset(uint32_t row, uint32_t column) {
    const uint32_t plain = row * row_bytes + column % panel_columns * 2;
    return column / panel_columns * panel_bytes + (plain ^ (plain >> 3 & (row_bytes - 16)));
  }

  // Turns offset(r, c) into offset(r + row, c + column), where c lies in the first panel and shares
  // no bit with `column`, and 8 divides `row`. Constant moves within a column cost no instruction.
  TREADLE_HOST_DEVICE static constexpr uint32_t moved(uint32_t from, uint32_t row,
                                                      uint32_t column) {
    return (from ^ column % panel_columns * 2) + row * row_bytes +
           column / panel_columns * panel_bytes;
  }

  unsigned char bytes[panels * panel_bytes];
};

}  // namespace treadle::cuda
