// How a call is divided among blocks, and what a block keeps in shared memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/integer.h"
#include "matmul/sm90/schedule.h"

namespace treadle::matmul::thin {

using sm90::Extent;

// A warpgroup multiplies a slab of b's columns with all of a's rows, a panel of K at a time.
inline constexpr int slab_columns = 64;
inline constexpr int panel_depth = 64;
inline constexpr int element_bytes = 2;
inline constexpr int slab_bytes = slab_columns * panel_depth * element_bytes;

// Floats from one row of a slab's sums to the next. The padding spreads a fragment over all banks.
inline constexpr int sums_pitch = slab_columns + 4;
inline constexpr int row_group = 8;  // rows of out that a warp's lanes hold side by side

inline constexpr int least_width = 16;
inline constexpr int most_rows = 128;
inline constexpr int most_slabs = 4;
inline constexpr int most_splits = 8;  // the largest portable cluster
inline constexpr int least_stages = 3;
inline constexpr int most_stages = 16;

inline constexpr int barrier_bytes = 1024;  // which keeps the ring aligned
inline constexpr int most_shared_bytes = 227 * 1024;

// For all rings on a multiprocessor. It leaves as much for the next launch.
inline constexpr int ring_budget = 110 * 1024;

// The narrow side of wgmma that holds so many rows.
constexpr int width_for(int rows) {
  return std::max(least_width, static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))));
}

// A thread's registers, and the most slabs with which two blocks then fit a multiprocessor.
constexpr int registers_for(int width) { return width <= 32 ? 56 : width == 64 ? 72 : 96; }
constexpr int slabs_of_two_blocks(int width) { return width <= 32 ? 4 : width == 64 ? 3 : 2; }

// A cluster takes a tile of `slabs` slabs, and each of its `splits` blocks a part of K. In a gated
// product the slabs are the gate's and the up projection's in turn.
struct Cut {
  int slabs = 1;
  int splits = 1;

  constexpr int tile_columns(const Extent& extent) const {
    return extent.tile_columns(slabs * slab_columns);
  }
  constexpr int64_t tiles(const Extent& extent) const {
    return extent.matrices() * ceil_div(extent.columns, tile_columns(extent));
  }
};

// Shared memory holds the barriers, a ring of stages, and the sums. A stage is what one step loads:
// `panels` times each slab of b and then a.
struct Division {
  // Drops the splits that would be empty.
  constexpr Division(const Extent& extent, Cut cut, int multiprocessors)
      : slabs(cut.slabs), tiles(static_cast<int>(cut.tiles(extent))) {
    const int width = width_for(extent.rows);
    panel_bytes = slabs * slab_bytes + width * panel_depth * element_bytes;

    const bool is_small = slabs <= 2 && width <= 64;
    const int residents = is_small && int64_t{tiles} * cut.splits > multiprocessors ? 2 : 1;
    const int budget = ring_budget / residents;
    panels = extent.depth > panel_depth && least_stages * 2 * panel_bytes <= budget ? 2 : 1;
    stages = std::clamp(budget / stage_bytes(), least_stages, most_stages);

    steps = ceil_div(extent.depth, step_depth());
    split_steps = ceil_div(steps, cut.splits);
    splits = ceil_div(steps, split_steps);

    // A block that stays for several tiles loads the next while it finishes one. Otherwise its sums
    // take the ring's place.
    sums_rows = round_up(extent.rows, row_group);
    const int sums_bytes = slabs * sums_rows * sums_pitch * int{sizeof(float)};
    const bool can_stay =
        splits == 1 && barrier_bytes + ring_bytes() + sums_bytes <= most_shared_bytes;
    const int rounds = can_stay ? ceil_div(tiles, residents * multiprocessors) : 1;
    clusters = ceil_div(tiles, rounds);
    if (rounds == 1) stages = std::min(stages, split_steps);
    sums_offset = rounds == 1 ? 0 : ring_bytes();
    shared_bytes = barrier_bytes + std::max(ring_bytes(), sums_offset + sums_bytes);
  }

  TREADLE_HOST_DEVICE constexpr int step_depth() const { return panels * panel_depth; }
  TREADLE_HOST_DEVICE constexpr int stage_bytes() const { return panels * panel_bytes; }
  constexpr int ring_bytes() const { return stages * stage_bytes(); }
  constexpr int64_t blocks() const { return int64_t{clusters} * splits; }

  TREADLE_HOST_DEVICE constexpr int first_step(int split) const { return split * split_steps; }
  TREADLE_HOST_DEVICE constexpr int steps_of(int split) const {
    return std::min(steps - first_step(split), int{split_steps});
  }

  int slabs;
  int tiles;
  int clusters = 0;
  int splits = 0;
  int steps = 0;  // of all splits
  int split_steps = 0;
  int panels = 0;
  int panel_bytes = 0;
  int stages = 0;
  int sums_rows = 0;    // of each slab
  int sums_offset = 0;  // from the ring's start
  int shared_bytes = 0;
};

// A model of an H200, in microseconds and bytes. Only the ratios matter.
inline constexpr double memory_rate = 4400e3;
inline constexpr double l2_rate = 8000e3;
inline constexpr double multiprocessor_rate = 62e3;
inline constexpr double sums_rate = 30e3;  // at which a cluster's block gathers sums
inline constexpr double split_time = 0.2;  // for each block of a cluster
inline constexpr double slack_weight = 0.1;
inline constexpr double large_cluster_slowness = 1.15;  // of more than two blocks, as measured

struct Estimate {
  constexpr Estimate(const Extent& extent, Cut cut, int multiprocessors) {
    const int64_t tiles = cut.tiles(extent);
    const double line_bytes = 1.0 * extent.depth * element_bytes;
    const double b_lines =
        static_cast<double>(extent.matrices()) * extent.columns * (extent.is_gated ? 2 : 1);
    const double a_lines = static_cast<double>(extent.matrices()) * extent.rows;
    memory = (b_lines + a_lines) * line_bytes / memory_rate;
    l2 = (b_lines + static_cast<double>(tiles) * extent.rows) * line_bytes / l2_rate;

    // A cluster lies within one group of about 16 multiprocessors.
    constexpr int group = 16;
    const int usable = cut.splits <= 2
                           ? multiprocessors
                           : std::max(multiprocessors / group, 1) * (group - group % cut.splits);
    const int block_depth = round_up(ceil_div(extent.depth, cut.splits), panel_depth);
    const int tile_width = cut.slabs * slab_columns;
    const double block_bytes = 1.0 * (tile_width + extent.rows) * block_depth * element_bytes;
    const auto turns = static_cast<double>(ceil_div(tiles * cut.splits, usable));
    busiest = turns * block_bytes / multiprocessor_rate;
    if (cut.splits > 2) slowness = large_cluster_slowness;
    if (cut.splits > 1) {
      const int sums_bytes = extent.rows * tile_width * int{sizeof(float)};
      gathering = cut.splits * split_time + turns * sums_bytes / sums_rate;
    }
  }

  // A limit that is not reached still slows the others a little.
  constexpr double time() const {
    return slowness * (std::max({memory, l2, busiest}) + slack_weight * (l2 + busiest) + gathering);
  }

  double memory = 0;
  double l2 = 0;       // which serves a again for each tile
  double busiest = 0;  // multiprocessor
  double gathering = 0;
  double slowness = 1;
};

// The quickest by the model. K is split only while all blocks can be resident.
constexpr Cut choose_cut(const Extent& extent, int multiprocessors) {
  Cut best{.slabs = extent.is_gated ? 2 : 1};
  double least = Estimate(extent, best, multiprocessors).time();
  const int projections = best.slabs;
  for (int slabs = projections; slabs <= most_slabs; slabs += projections) {
    // Large clusters do not fill the GPU evenly, so their blocks must be able to double up.
    const bool doubles_up = slabs <= slabs_of_two_blocks(width_for(extent.rows));
    const int split_limit = doubles_up ? most_splits : 2;
    for (Cut cut{.slabs = slabs}; cut.splits <= split_limit; ++cut.splits) {
      if (cut.splits > 1 && cut.tiles(extent) * cut.splits > int64_t{2} * multiprocessors) break;
      const double time = Estimate(extent, cut, multiprocessors).time();
      if (time >= least) continue;
      best = cut;
      least = time;
    }
  }
  return best;
}

}  // namespace treadle::matmul::thin
