// Which columns get wide tiles and which narrow ones, so that few multiprocessors stand idle.
#pragma once

#include <cstdint>

#include "matmul/sm90/schedule.h"

namespace treadle::matmul::sm90 {

// Times are in steps of a wide tile. A narrow tile does half the work, but reads a as often.
inline constexpr double narrow_step_time = 0.6;
inline constexpr double second_launch_time = 6;

constexpr int64_t rounds(const Extent& extent, int width, int clusters) {
  return ceil_div(extent.pairs(width), clusters);
}

constexpr double time_with(const Extent& extent, int width, int clusters) {
  const double tile_time = extent.steps() * (width == wide ? 1 : narrow_step_time);
  return static_cast<double>(rounds(extent, width, clusters)) * tile_time;
}

// Wide tiles for the first columns, and a second launch with narrow ones for any that are left.
struct Division {
  int wide_columns;
  double time;
};

// Leaves a last round of wide tiles to narrow ones, if it is empty enough for that to pay.
constexpr Division divide(const Extent& extent, int clusters) {
  const Division whole{extent.columns, time_with(extent, wide, clusters)};
  const int64_t pairs = (rounds(extent, wide, clusters) - 1) * clusters / extent.matrices();
  const int64_t column_tiles = pairs * pair_blocks / extent.row_tiles();
  if (column_tiles == 0) return whole;

  Extent first = extent;
  Extent rest = extent;
  first.columns = static_cast<int>(column_tiles * extent.tile_columns(wide));
  rest.columns -= first.columns;
  const double time =
      time_with(first, wide, clusters) + second_launch_time + time_with(rest, narrow, clusters);
  return time < whole.time ? Division{first.columns, time} : whole;
}

constexpr bool narrow_tiles_pay(const Extent& extent, int clusters) {
  return time_with(extent, narrow, clusters) < divide(extent, clusters).time;
}

}  // namespace treadle::matmul::sm90
