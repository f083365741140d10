// Where tiles leave dk and dv when each has only a part of a KV head's group.
#pragma once

#include <cstdint>

#include "attention/backward/problem.h"
#include "core/context.h"

namespace treadle::attention::backward::sm90 {

// [run of heads, key, 2, width]: dk / scale, then dv before dropout's factor. Only the rows of keys
// that some query sees are written.
struct PartialSums {
  float* data = nullptr;  // null if tiles have whole groups
  int width = 0;
  int parts = 1;           // of a group
  int64_t batch_rows = 0;  // from one sequence to the next; 0 in a packed batch
  int64_t run_rows = 0;

  TREADLE_HOST_DEVICE constexpr int row_stride() const { return 2 * width; }

  TREADLE_HOST_DEVICE constexpr float* at(int batch, int row, int run) const {
    return data + (run * run_rows + batch * batch_rows + row) * row_stride();
  }
};

void load_joining_pass();

// Adds the parts in their order, and writes those rows of dk and dv. It starts early.
void join_parts(const Problem& problem, const PartialSums& partial, const Launch& launch);

}  // namespace treadle::attention::backward::sm90
