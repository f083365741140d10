// Cuts an attention call into tasks for the CPU's threads.
//
// The query heads that share a KV head are folded into rows, so that its keys are read once for all
// of them: row r of a sequence is query r / group_size of the group's head r % group_size.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/problem.h"

namespace treadle::attention {

// Rows and keys of one sequence. A task is a tile and a KV head.
struct CpuTile {
  int sequence = 0;
  int64_t first_row = 0;
  int rows = 0;
  int key_begin = 0;
  int key_end = 0;
  int64_t first_partial = -1;  // where its rows' results go, if it has only part of their keys
};

// A sequence with few rows, whose keys are divided among tiles. Part p of row r is the partial
// result first_partial + p * rows + r.
struct CpuSplit {
  int sequence = 0;
  int rows = 0;
  int parts = 0;
  int64_t first_partial = 0;
};

struct CpuSchedule {
  std::vector<CpuTile> tiles;  // the longest first
  std::vector<CpuSplit> splits;
  int64_t partials = 0;  // for each KV head
};

// Costs count scores. Reading a key costs as much as several rows' scores, and so does a row's
// input and output.
constexpr double cost_of(int64_t rows, int keys) {
  return (static_cast<double>(rows) + 8) * (keys + 16.0);
}

// About how long one thread would take over the call.
double estimate_nanoseconds(const Problem& problem);

// Tiles start at multiples of `panel_rows`, and a sequence's splits follow from its own lengths. So
// neither the number of threads nor the rest of the batch changes the order of any row's sums.
CpuSchedule schedule_for_cpu(const Problem& problem, int panel_rows, int threads);

}  // namespace treadle::attention
