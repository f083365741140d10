// How a matrix of 16-bit elements lies in shared memory for TMA and wgmma.
#pragma once

#include <cstdint>

#include "core/integer.h"

namespace treadle::cuda::sm90 {

// The matrix is cut into panels of up to 64 columns, each stored row by row. Within eight rows the
// 16-byte chunks are permuted, so that a column of chunks touches every bank once.
template <int row_count, int column_count>
struct alignas(1024) SwizzledTile {
  static constexpr int rows = row_count;
  static constexpr int columns = column_count;
  static constexpr int panel_columns = columns < 64 ? columns : 64;
  static constexpr int panels = columns / panel_columns;
  static constexpr int row_bytes = 2 * panel_columns;
  static constexpr int panel_bytes = rows * row_bytes;
  static_assert(columns == 32 || columns % 64 == 0);
  static_assert(panel_bytes % 1024 == 0, "the permutation follows address bits 7 to 9");

  TREADLE_HOST_DEVICE static constexpr uint32_t offset(uint32_t row, uint32_t column) {
    const uint32_t plain = row * row_bytes + column % panel_columns * 2;
    return column / panel_columns * panel_bytes + (plain ^ (plain >> 3 & (row_bytes - 16)));
  }

  unsigned char bytes[panels * panel_bytes];
};

}  // namespace treadle::cuda::sm90
