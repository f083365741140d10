// What the few-row kernel accepts, how it shares out a product, and where a block keeps things.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/device.h"
#include "cuda/shared_memory.h"
#include "cuda/walk.h"
#include "quantized/cuda/few_rows/spans.h"
#include "quantized/problem.h"

namespace treadle::quantized::spans {

inline constexpr int most_warps = 16;  // of a block, and of a multiprocessor at 128 registers
inline constexpr int tile_lines = 16;  // of weights, in one instruction
inline constexpr int half_lines = tile_lines / 2;
inline constexpr int group_rows = 8;  // of x, in one instruction
inline constexpr int group_sums = tile_lines * group_rows;
inline constexpr int chunk_bytes = 16;
inline constexpr int gathered_warps = 4;  // whose sums are read at a time
inline constexpr int most_stages = 4;

// Where the sum of a line and a row lies among a tile's: as the tensor cores deal them to lanes.
TREADLE_HOST_DEVICE constexpr int place_of_sum(int line, int row) {
  const int lane = line % half_lines * 4 + row % group_rows / 2;
  return row / group_rows * group_sums + 4 * lane + line / half_lines * 2 + row % 2;
}

// Lines are copied in aligned chunks, so this many bytes come before one in shared memory. It is
// the same in every half of every tile, since eight lines are a whole number of chunks.
TREADLE_HOST_DEVICE int lead_of(const uint8_t* line) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(line) % chunk_bytes);
}

// A block takes some tiles and some rows. In each pass along the depth, each of its warps holds one
// span of x in registers, and the tiles stream past through a ring of stages.
struct Plan {
  // For a problem that is not refused.
  Plan(const Problem& problem, const Device& device);

  int blocks() const { return ceil_div(tiles, block_tiles) * row_blocks; }
  int shared_bytes() const { return ring_offset + stages * stage_bytes; }

  // Where a pass starts in a line of the first tile.
  TREADLE_HOST_DEVICE const uint8_t* start_of(int line, int pass) const {
    return (line < half_lines ? upper : lower) + (line & (half_lines - 1)) * line_stride +
           int64_t{pass} * pass_bytes;
  }

  // Where in a stage a warp finds its span of a line. One that has none multiplies the first by 0.
  TREADLE_HOST_DEVICE int span_offset(int warp, int line, int pass) const {
    const int own = pass * pass_bytes + warp * span_bytes < used_bytes ? warp : 0;
    return line * pitch + lead_of(start_of(line, pass)) + own * span_bytes;
  }

  matmul::Product product;  // without b and up

  // The first tile's halves: eight lines of gate and eight of up, or else sixteen neighbours.
  const uint8_t* upper = nullptr;
  const uint8_t* lower = nullptr;
  int64_t line_stride = 0;
  int64_t tile_stride = 0;
  int tile_columns = 0;
  int tiles = 0;
  int block_tiles = 0;
  cuda::Divisor by_block_columns;
  int column_writers = 0;  // the threads that share out the rows of a column

  int groups = 0;  // a float32 x takes two for 8 rows: its leading bits, and the rest
  int block_rows = 0;
  int row_blocks = 0;
  cuda::Divisor by_row_blocks;

  int warps = 0;
  int passes = 0;
  int span_bytes = 0;
  int pass_bytes = 0;  // of a line
  int used_bytes = 0;  // of a whole line
  int last_pass_bytes = 0;
  int last_padding = 0;
  bool is_ragged = false;  // whether a pass may start or end inside a chunk, or end inside a span
  bool has_bulk_copies = false;

  // Shared memory holds two sets of each warp's sums, each tile's totals, and the ring.
  int set_bytes = 0;
  int totals_offset = 0;
  int ring_offset = 0;
  int pitch = 0;  // of a stage's lines: an odd number of chunks, so that eight touch every bank
  int stage_bytes = 0;  // its lines, and a chunk for its barriers
  int stages = 0;
  int last_stage_offset = 0;

 private:
  void share_out(int resident, const Device& device);
};

const char* refuse(const Problem& problem, const Device& device);

}  // namespace treadle::quantized::spans
