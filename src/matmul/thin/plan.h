// What the kernel for few rows on Hopper accepts, and the arguments that it gets.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "cuda/sm90/row_map.h"
#include "cuda/walk.h"
#include "matmul/problem.h"
#include "matmul/thin/division.h"

namespace treadle::matmul::thin {

// A thread finishes and stores this many neighbouring results at a time.
inline constexpr int run_columns = 4;

struct Arguments {
  Arguments(const Problem& problem, const Device& device);

  // What the first load needs comes first.
  Division division;
  cuda::Divisor splits;
  cuda::Divisor column_tiles;
  cuda::Divisor inner;  // the second batch axis
  int tile_columns;

  // The next kernel may start when so many are left. Clusters that start sooner settle unevenly.
  int early_steps;

  bool b_by_rows;  // stored as [K, N]
  bool b_repeats;
  bool has_whole_runs;   // out is dense, and aligned for runs
  bool is_direct;        // and its results are the sums
  int64_t outer_stride;  // of out
  int64_t inner_stride;
  Product product;
  cuda::sm90::RowMap a{};
  cuda::sm90::RowMap b[2]{};  // for even and odd slabs
};

// Why the kernel cannot serve the problem, or null if it can. What follows needs one that it can.
const char* refuse(const Problem& problem, const Device& device);

// Whether the kernel is faster than those that follow it in the tables.
bool pays(const Problem& problem, const Device& device);

}  // namespace treadle::matmul::thin
