// The workspace of a backward pass on a GPU. It has a row for each query and head, and no padding
// between sequences.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/backward/gradient.h"
#include "attention/backward/problem.h"
#include "core/context.h"

namespace treadle::attention::backward {

// What a main kernel wants besides `Scratch::terms`.
struct Needs {
  int sum_width = 0;  // floats for each row of dq: 0, or a multiple of 32 that covers the head size
  int64_t counters = 0;

  // Whether it starts the sums itself, and writes dq for every query to which the band shows a key.
  bool rounds_sums = false;
};

// A layout of `Scratch::sums` as [panel, head, row, width]. Neighbouring rows of a panel are one
// run of memory, which a warp can write to a copy in shared memory without bank conflicts.
struct Panels {
  static constexpr int width = 64;

  // `rows` is `Scratch::rows`, and `index` is from `Scratch::index`.
  TREADLE_HOST_DEVICE static constexpr int64_t row(int64_t rows, int64_t index, int panel) {
    return (panel * rows + index) * width;
  }

  TREADLE_HOST_DEVICE static constexpr unsigned column(unsigned index, unsigned channel) {
    return (channel % 32 ^ index % 4 * 8) + (channel & 32);
  }
};

struct Scratch {
  // After the last row of `terms` and of `sums`, so that a whole tile from any row on lies inside.
  // What they hold does not matter; it is set only so that no kernel reads unwritten memory.
  static constexpr int spare_rows = 256;

  RowTerms* terms = nullptr;     // [head, row]
  float* sums = nullptr;         // [head, row, sum_width], of dq / scale
  unsigned* counters = nullptr;  // for the main kernel's own use
  Needs needs;
  int64_t batch_rows = 0;  // from one sequence to the next; 0 in a packed batch
  int64_t head_rows = 0;
  int64_t rows = 0;  // of all heads

  Scratch(const Problem& problem, Needs wanted, void* workspace)
      : needs(wanted),
        batch_rows(problem.forward.packed ? 0 : problem.forward.queries.rows),
        head_rows(rows_of(problem)),
        rows(head_rows * problem.forward.heads) {
    const Offsets offsets(problem, needs);
    auto* const base = static_cast<std::byte*>(workspace);
    terms = reinterpret_cast<RowTerms*>(base);
    sums = reinterpret_cast<float*>(base + offsets.sums);
    counters = reinterpret_cast<unsigned*>(base + offsets.counters);
  }

  static size_t bytes(const Problem& problem, Needs needs) { return Offsets(problem, needs).end; }

  // The arguments are those of `View::index`.
  TREADLE_HOST_DEVICE constexpr int64_t index(int64_t batch, int64_t row, int64_t head) const {
    return head * head_rows + batch * batch_rows + row;
  }

  // Of one head.
  static int64_t rows_of(const Problem& problem) {
    return int64_t{problem.forward.packed ? 1 : problem.forward.batch} *
           problem.forward.queries.rows;
  }

 private:
  struct Offsets {
    Offsets(const Problem& problem, Needs needs) {
      const size_t rows = rows_of(problem) * problem.forward.heads + spare_rows;
      sums = round_up(rows * sizeof(RowTerms), workspace_alignment);
      counters = sums + round_up(rows * needs.sum_width * sizeof(float), workspace_alignment);
      end = counters + needs.counters * sizeof(unsigned);
    }

    size_t sums, counters, end;
  };
};

}  // namespace treadle::attention::backward
