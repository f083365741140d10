// How the GPU kernels for any block cut it up, and where each piece lies in their working memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/device.h"
#include "core/integer.h"
#include "cuda/shared_memory.h"
#include "hadamard/problem.h"

namespace treadle::hadamard {

// How many thread blocks a multiprocessor's shared memory holds.
inline int blocks_in_shared_memory(const Device& device, int shared_bytes) {
  return device.shared_bytes_per_sm / (shared_bytes + cuda::reserved_shared_bytes);
}

// How many a device holds at once, if a multiprocessor has registers for `by_registers`.
inline uint32_t resident_blocks(const Device& device, int by_registers, int shared_bytes) {
  return std::min(by_registers, blocks_in_shared_memory(device, shared_bytes)) *
         device.multiprocessors;
}

// `sm80_panels` sees a block as a matrix X, whose transform is W X H_columns. W is the base, times
// as many factors H_2 as fill the tensor cores' rows or shorten the matrix's. A tile is one such
// matrix in panels of 128 columns, or several side by side in one panel.
struct PanelPlan {
  static constexpr int panel_columns = 128;
  static constexpr int band_rows = 16;
  static constexpr int pack_width = 8;
  static constexpr int most_columns = 1024;
  static constexpr int most_warps = 16;

  // A strip is one row of a panel. Strips are numbered row after row, and half a warp finishes
  // eight, of which each lane holds one pack.
  static constexpr int strip_lanes = panel_columns / pack_width;
  static constexpr int strips_per_lane = most_columns / panel_columns;

  // Padding that puts four neighbouring rows of sums in different banks.
  static constexpr int row_padding = 8;

  int rows;
  int column_bits;
  int fold_bits = 0;  // the factors H_2 in W
  int panel_bits;

  // For segments of `pack_width` or more.
  constexpr PanelPlan(int order, int segment) : rows(order) {
    int columns = segment;
    for (; columns > most_columns || (2 * rows <= band_rows && columns > pack_width);
         columns /= 2) {
      rows *= 2;
      ++fold_bits;
    }
    column_bits = std::countr_zero(static_cast<unsigned>(columns));
    panel_bits = std::countr_zero(static_cast<unsigned>(ceil_div(columns, panel_columns)));
  }

  // The same plan, in which the compiler knows what follows from the number of panels.
  template <int known_bits>
  TREADLE_HOST_DEVICE constexpr PanelPlan with_panel_bits() const {
    PanelPlan plan = *this;
    plan.panel_bits = known_bits;
    if (known_bits > 0) plan.column_bits = std::countr_zero(unsigned{panel_columns}) + known_bits;
    return plan;
  }

  TREADLE_HOST_DEVICE constexpr int columns() const { return 1 << column_bits; }
  TREADLE_HOST_DEVICE constexpr int panels() const { return 1 << panel_bits; }
  TREADLE_HOST_DEVICE constexpr int bands() const { return ceil_div(rows, band_rows); }
  TREADLE_HOST_DEVICE constexpr int warps() const { return bands() << panel_bits; }
  TREADLE_HOST_DEVICE constexpr int strips() const { return rows << panel_bits; }
  TREADLE_HOST_DEVICE constexpr int blocks() const {
    return panel_columns << panel_bits >> column_bits;
  }

  // Which of the tile's blocks a column of a panel belongs to, and its element's place there.
  TREADLE_HOST_DEVICE constexpr int block_of(int column) const { return column >> column_bits; }
  TREADLE_HOST_DEVICE constexpr int place_in_block(int strip, int column) const {
    return (strip << (column_bits - panel_bits)) + (column & (columns() - 1));
  }

  // The strips of sums that pass through shared memory: all that some lane reads.
  TREADLE_HOST_DEVICE constexpr int kept_strips() const {
    return round_up(strips(), strips_per_lane);
  }

  // Where a sum lies, in floats. In every other 32 columns the halves of each pack change places,
  // so that eight lanes that read the same half of their packs touch every bank once.
  TREADLE_HOST_DEVICE constexpr int strip_start(int strip) const {
    return strip * panel_columns + (strip >> panel_bits) * row_padding;
  }
  TREADLE_HOST_DEVICE static constexpr int place_in_strip(int column) {
    return column ^ (column >> 3 & 4);
  }

  // Shared memory holds the inputs, W, each warp's largest magnitudes, and the sums. In bytes:
  TREADLE_HOST_DEVICE constexpr int weights_start() const {
    return warps() * band_rows * panel_columns * 2;
  }
  TREADLE_HOST_DEVICE constexpr int largest_start() const {
    return weights_start() + bands() * bands() * band_rows * band_rows * 2;
  }
  TREADLE_HOST_DEVICE constexpr int sums_start() const {
    return largest_start() + warps() * strip_lanes * 4;
  }
  constexpr int shared_bytes() const { return sums_start() + strip_start(kept_strips()) * 4; }
};

// `cuda_shared` and `cuda_workspace` keep a tile of whole blocks in a buffer of floats. A team of
// neighbouring threads reads and writes each block.
struct BufferPlan {
  static constexpr int least_threads = 128;
  static constexpr int most_threads = 1024;
  static constexpr int most_thread_values = max_block / most_threads;

  // The first two passes of butterflies work on runs of this many floats, whatever the block.
  static constexpr int run = 1024;

  // The rows of the base that a thread applies at once.
  static constexpr int row_group = 4;

  int order;  // 0 without a base
  int segment_bits;
  int blocks;
  int threads;
  int team_bits;
  int floats;

  explicit BufferPlan(const Problem& problem)
      : order(problem.base.is_trivial() ? 0 : problem.base.order),
        segment_bits(std::countr_zero(static_cast<unsigned>(problem.segment()))),
        blocks(std::clamp(run / rounded(problem.block), 1, least_threads)),
        threads(std::max(rounded(problem.block) / most_thread_values, least_threads)),
        team_bits(std::countr_zero(static_cast<unsigned>(threads / blocks))),
        floats(round_up(blocks * problem.block, run)) {}

  TREADLE_HOST_DEVICE int segment() const { return 1 << segment_bits; }
  TREADLE_HOST_DEVICE int team() const { return 1 << team_bits; }
  TREADLE_HOST_DEVICE int padded_order() const { return round_up(order, row_group); }

  // Where an element of the tile lies. Fours stay together, and the lanes of a pass over distances
  // from 4 to 32, which are 64 apart in fours, get different banks.
  TREADLE_HOST_DEVICE static constexpr int place(int element) {
    return element ^ (element >> 4 & 28);
  }

  // After the tile come the base and each warp's largest magnitude. In floats:
  TREADLE_HOST_DEVICE int largest_start() const { return floats + order * padded_order(); }
  TREADLE_HOST_DEVICE int size() const { return largest_start() + most_threads / 32; }
  int bytes() const { return size() * 4; }

 private:
  static int rounded(int block) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(block)));
  }
};

}  // namespace treadle::hadamard
