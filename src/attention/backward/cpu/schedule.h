// Cuts a backward pass into work for the CPU's threads. Rows are folded as in the forward pass.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/backward/problem.h"
#include "attention/cpu/schedule.h"

namespace treadle::attention::backward {

// One KV head of one sequence: all the scores that add to the same rows of dk and dv.
struct Unit {
  int sequence = 0;
  int kv_head = 0;
  int64_t rows = 0;
  int key_begin = 0;  // no row sees a key outside these
  int key_end = 0;
  double nanoseconds = 0;  // about how long one thread would take
  int64_t round = 0;       // units that add to the same element of d_bias lie in different rounds
};

// Round by round, and within each the longest first.
std::vector<Unit> units_of(const Problem& problem);

// How many of a round's first units all threads should work on together. Each of the others goes to
// one thread, in whose cache its sums then stay.
int64_t count_shared(const Problem& problem, std::span<const Unit> units, int threads);

struct UnitTile {
  static constexpr int64_t none = -1;

  CpuTile tile;
  int64_t unit = 0;
  int64_t leader = none;  // the tile with the rows that follow, which comes earlier in the list
};

// Each unit's tiles from its last rows to its first. They start at multiples of `panel_rows`.
std::vector<UnitTile> tiles_of(const Problem& problem, std::span<const Unit> units, int panel_rows,
                               int threads);

}  // namespace treadle::attention::backward
