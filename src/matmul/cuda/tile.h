// Which thread of the tiled GPU kernel holds what. Host code can check all of it.
//
// Both operands are seen as [line, depth]: a line is a row of a or a column of b. A stage is 128
// bytes of depth of a tile's lines, and moves in chunks of 16 bytes.
#pragma once

#include "core/integer.h"

namespace treadle::matmul::tile {

inline constexpr int lines = 64;  // a block's tile of out is lines x lines
inline constexpr int threads = 128;
inline constexpr int chunk_bytes = 16;
inline constexpr int line_chunks = 8;
inline constexpr int thread_chunks = lines * line_chunks / threads;

// A spare chunk moves each line of shared memory four banks on from the one before.
inline constexpr int padded_line_chunks = line_chunks + 1;

struct Position {
  int line;
  int depth;
};

// Where chunk `index` of a stage starts, for chunks of `width` elements. A chunk runs along the
// depth, or across lines, whichever is dense in memory. Across lines, two neighbouring threads
// share a 32-byte sector and the rest of the warp spreads over the depth, and so over the banks.
TREADLE_HOST_DEVICE constexpr Position chunk_start(int index, int width, bool along_depth) {
  if (along_depth) return {index / line_chunks, index % line_chunks * width};
  const int depth = line_chunks * width;
  return {(index / (2 * depth) * 2 + index % 2) * width, index / 2 % depth};
}

// The four warps take a 32 x 32 quarter each, as 2 x 4 fragments of mma.m16n8k16. A thread sums
// `thread_rows` rows by `fragment_columns` pairs of columns.
inline constexpr int warp_lines = 32;
inline constexpr int thread_rows = 4;
inline constexpr int fragment_columns = 4;

struct Thread {
  int index;

  // Rows 2 i and 2 i + 1 are the upper and lower half of fragment i.
  TREADLE_HOST_DEVICE constexpr int row(int i) const {
    return index / 64 * warp_lines + 8 * i + group();
  }

  // The first of the two columns that it sums in fragment j.
  TREADLE_HOST_DEVICE constexpr int column(int j) const {
    return fragment_column(j) + 2 * member();
  }

  // The column of b that it feeds to the tensor cores for fragment j.
  TREADLE_HOST_DEVICE constexpr int fed_column(int j) const { return fragment_column(j) + group(); }

  // The chunk of each line that it feeds in half `half` of a stage. The order of the depth is free
  // as long as a and b agree, and this one needs only 16-byte loads, with no bank conflict.
  TREADLE_HOST_DEVICE constexpr int fed_chunk(int half) const { return 2 * member() + half; }

 private:
  TREADLE_HOST_DEVICE constexpr int group() const { return index % 32 / 4; }
  TREADLE_HOST_DEVICE constexpr int member() const { return index % 4; }
  TREADLE_HOST_DEVICE constexpr int fragment_column(int j) const {
    return index / 32 % 2 * warp_lines + 8 * j;
  }
};

}  // namespace treadle::matmul::tile
