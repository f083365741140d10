// What the Hopper backward kernels accept and need, decided on the host.
#pragma once

#include <cstddef>

#include "attention/backward/cuda/scratch.h"
#include "attention/backward/sm90/partial_sums.h"
#include "attention/backward/sm90/schedule.h"

namespace treadle::attention::backward::sm90 {

// A step's dq is two squares of 64.
constexpr int query_rows_for(int head_dim) { return 2 * 64 * 64 / head_dim; }

// What `Scratch::counters` holds.
class Counters {
 public:
  TREADLE_HOST_DEVICE explicit Counters(const Scratch& scratch) : first_(scratch.counters) {}

  static constexpr int64_t count(int64_t rows) { return 1 + rows; }

  // How many tiles have been taken.
  TREADLE_HOST_DEVICE unsigned* queue() const { return first_; }

  // The number of the tile whose turn it is at the step that begins with this row of the scratch.
  TREADLE_HOST_DEVICE unsigned* of_row(int64_t index) const { return first_ + 1 + index; }

 private:
  unsigned* first_;
};

// The forward problem with `d_out` in the place of `out`.
attention::Problem reading_d_out(const Problem& problem);

// Why a kernel for head sizes up to `head_dim` cannot serve the problem, or null if it can.
const char* refuse(const Problem& problem, int head_dim, bool is_general);

// `blocks` is how many run at once.
Plan plan_for(const Problem& problem, int head_dim, int blocks);

Needs needs_of(const Problem& problem, const Plan& plan, int head_dim);

PartialSums partial_sums_of(const Problem& problem, const Plan& plan, int head_dim,
                            void* workspace);

// Enough for any plan, so that it never shrinks when a larger problem gets another one.
size_t workspace_bytes(const Problem& problem, int head_dim, int blocks);

}  // namespace treadle::attention::backward::sm90
