// What the few-row kernel accepts, and how its blocks share out a product.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/device.h"
#include "quantized/problem.h"
#include "quantized/trellis/states.h"

namespace treadle::quantized::trellis {

inline constexpr int warp_tiles = 2;  // side by side
inline constexpr int warp_columns = warp_tiles * exl3::tile_side;
inline constexpr int group_rows = 8;              // of x, in one instruction
inline constexpr int band_rows = 2 * group_rows;  // of x, in one block
inline constexpr int most_rows = 4 * band_rows;   // beyond, it pays to expand the weights once

// Of a block. Two groups of rows need 72 registers.
constexpr int most_warps(int groups) { return groups == 1 ? 32 : 28; }

// One row's run of rotated inputs in shared memory. Its size keeps two rows on different banks.
struct alignas(64) RotatedRun {
  // Of each two tiles, each lane of a quad finds its B operands in 16 bytes. This is the first of
  // the inputs i, i + 1, i + 8 and i + 9 that the `index`th 8 bytes hold.
  TREADLE_HOST_DEVICE static constexpr int first_input(int index) {
    return (index / 8 * 2 + index % 2) * exl3::tile_side + index / 2 % 4 * 2;
  }

  uint32_t pairs[exl3::rotation / 2];  // float16
  float scale;                         // a power of two, by which they were divided
  float offset;                        // what every product with them lacks
};

// A block has a band of rows, a slice of the depth, and `warp_columns` of one projection for each
// of its warps. It leaves float32 sums in the workspace, as [projection][slice][row][padded
// column].
struct Plan {
  Plan(const Problem& problem, const Device& device);

  struct Share {
    int first_row;
    int projection;
    int slice;
    int first_column;
  };

  TREADLE_HOST_DEVICE constexpr Share share(unsigned block) const {
    const unsigned line = block / column_blocks;
    const unsigned layer = line / slices;
    const unsigned is_gated = projections - 1;
    return {static_cast<int>(layer >> is_gated) * band_rows, static_cast<int>(layer & is_gated),
            static_cast<int>(line % slices),
            static_cast<int>(block % column_blocks) * warps * warp_columns};
  }

  TREADLE_HOST_DEVICE constexpr int64_t sums_offset(int projection, int slice, int row) const {
    return ((int64_t{projection} * slices + slice) * rows + row) * padded_columns;
  }

  int blocks() const { return ceil_div(rows, band_rows) * projections * slices * column_blocks; }
  int groups() const { return rows > group_rows ? 2 : 1; }
  int ring_bytes() const {
    return run_tiles * warp_tiles * (has_four_bits ? FourBits::pitch : AnyRate::pitch);
  }
  int shared_bytes() const {
    return warps * ring_bytes() + slice_runs * groups() * group_rows * int{sizeof(RotatedRun)};
  }

  int rows;
  int projections;
  int padded_columns;
  int runs;  // of the whole depth
  bool has_four_bits;
  int warps = 0;
  int column_blocks = 0;
  int slices = 0;
  int slice_runs = 0;  // of all but the last
};

// The most that a block can have.
constexpr int shared_bytes_limit(int bytes_per_sm) { return bytes_per_sm - 1024; }

const char* refuse_few_rows(const Problem& problem, const Device& device);
size_t few_rows_workspace(const Problem& problem, const Device& device);

}  // namespace treadle::quantized::trellis
