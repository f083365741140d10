// How the packed CPU kernel cuts out into blocks for its threads. Plain code, the same for every
// instruction set.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integer.h"

namespace treadle::matmul {

// An axis of out, cut into nearly equal parts at multiples of `step`. The first is the longest.
struct Cut {
  int64_t size;
  int64_t step;
  int64_t parts;

  int64_t steps() const { return ceil_div(size, step); }
  int64_t start(int64_t part) const {
    return std::min(size, (part * (steps() / parts) + std::min(part, steps() % parts)) * step);
  }
  int64_t length(int64_t part) const { return start(part + 1) - start(part); }
};

// Each block of each product is one task, and threads take them in rounds.
struct Division {
  // Copying one element of an operand takes about as long as this many multiply-adds.
  static constexpr int64_t copy_cost = 8;

  int64_t products;
  Cut rows;
  Cut columns;

  int64_t tasks() const { return products * rows.parts * columns.parts; }

  // In multiply-adds for each step of the depth. Every block copies its own operands.
  int64_t time(int threads) const {
    const int64_t height = rows.length(0);
    const int64_t width = columns.length(0);
    return ceil_div(tasks(), threads) * (height * width + copy_cost * (height + width));
  }

  // The quickest division that is at least as fine. For each number of row parts, the candidates
  // are the columns that just fill the last round, or one more.
  Division shared_among(int threads) const {
    Division best = *this;
    const int64_t most_row_parts = std::min(rows.parts + threads - 1, rows.steps());
    for (Division trial = *this; trial.rows.parts <= most_row_parts; ++trial.rows.parts) {
      const int64_t strips = products * trial.rows.parts;
      const int64_t slots = round_up(strips * columns.parts, threads);
      for (const int64_t tasks : {slots, slots + threads}) {
        trial.columns.parts = std::min(tasks / strips, columns.steps());
        if (trial.time(threads) < best.time(threads)) best = trial;
      }
    }
    return best;
  }
};

}  // namespace treadle::matmul
