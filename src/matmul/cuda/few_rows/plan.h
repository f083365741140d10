// What the few-row kernel accepts, and how its warps share out a product.
#pragma once

#include "core/device.h"
#include "matmul/problem.h"

namespace treadle::matmul::streaming {

inline constexpr int log_warps = 3;
inline constexpr int warps = 1 << log_warps;
inline constexpr int tile_lines = 16;  // the dense lines of b, or of b and up, in one instruction
inline constexpr int step_depth = 128;
inline constexpr int group_rows = 8;  // of a, in one instruction
inline constexpr int most_rows = 2 * group_rows;

// A warp takes two tiles where its registers allow, which halves its reads of a.
TREADLE_HOST_DEVICE constexpr int tiles_of(int input_bytes, int groups) {
  return input_bytes * groups == 2 ? 2 : 1;
}

struct Plan {
  // The problem is transposed if that makes a the float32 operand, or else the smaller one.
  explicit Plan(const Problem& given);

  TREADLE_HOST_DEVICE constexpr int log_block_columns() const {
    return log_warp_columns + log_warps - log_splits;
  }

  int groups() const { return problem.first.rows > group_rows ? 2 : 1; }
  int64_t blocks() const { return product_blocks * problem.batch.count(); }

  Problem problem;
  int log_warp_columns;
  int log_splits;  // of the warps that have the same columns, and take turns along the depth
  int64_t product_blocks;
};

const char* refuse(const Problem& problem, const Device& device);
bool suits(const Problem& problem, const Device& device);

}  // namespace treadle::matmul::streaming
