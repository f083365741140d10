// How a GPU's teams share the rows of the backward pass, and the workspace that their sums fill.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integer.h"
#include "norm/cuda/team.h"

namespace treadle::norm::backward {

// As many teams as run at once. Team t takes rows t, t + teams, ..., and has its own sum for
// d_weight. The workspace holds `block_sums`, and then those sums as float [teams][columns].
struct Crew {
  static constexpr int columns_per_thread = 16;
  static constexpr int threads_per_multiprocessor = 1024;  // at most

  // Teams that share a block are first added over the blocks, to one sum for each place in a block.
  static constexpr int64_t block_sums = int64_t{Team::shared_block} * columns_per_thread;

  static Team team_for(int64_t columns) { return Team(ceil_div(columns, columns_per_thread)); }

  // `resident_blocks` is how many fit on a multiprocessor.
  static uint32_t blocks(const Team& team, int64_t rows, int multiprocessors, int resident_blocks) {
    const int most = threads_per_multiprocessor / static_cast<int>(team.block_threads());
    const int64_t at_once = int64_t{multiprocessors} * std::clamp(resident_blocks, 1, most);
    return static_cast<uint32_t>(std::min(ceil_div(rows, team.rows_per_block()), at_once));
  }

  // Enough for any `resident_blocks`, and it never shrinks when a size grows.
  static int64_t workspace_floats(int64_t rows, int64_t columns, int multiprocessors) {
    const int64_t per_multiprocessor =
        std::max<int64_t>(int64_t{threads_per_multiprocessor} * columns_per_thread,
                          threads_per_multiprocessor / Team::most_threads * columns);
    const int64_t idle_teams = block_sums;  // in the last block
    return block_sums + std::min(rows * columns + idle_teams, multiprocessors * per_multiprocessor);
  }
};

}  // namespace treadle::norm::backward
