// What the kernels for one row and for a few accept, and how their warps share out a product.
#pragma once

#include "core/device.h"
#include "matmul/problem.h"

namespace treadle::matmul::streaming {

inline constexpr int log_warps = 3;
inline constexpr int warps = 1 << log_warps;
inline constexpr int tile_lines = 16;  // the dense lines of b, or of b and up, in one instruction
inline constexpr int step_depth = 128;
inline constexpr int group_rows = 8;  // of a, in one instruction
inline constexpr int launch_rows = 2 * group_rows;

// Up to this many launches read the weights sooner than another kernel widens them for float32.
inline constexpr int most_mixed_launches = 4;

constexpr int groups_of(int64_t rows) { return rows > group_rows ? 2 : 1; }

// A warp takes two tiles where its registers allow, which halves its reads of a.
TREADLE_HOST_DEVICE constexpr int tiles_of(int input_bytes, int groups) {
  return input_bytes * groups == 2 ? 2 : 1;
}

// The weights that a warp of the kernel for one row reads at once.
namespace one_row {
inline constexpr int lines = 2;
inline constexpr int step_depth = 512;
}  // namespace one_row

struct Plan {
  // The problem is transposed if that makes a the float32 operand, or else the smaller one.
  static Plan of_one_row(const Problem& given);
  static Plan of_few_rows(const Problem& given);

  TREADLE_HOST_DEVICE constexpr int log_block_columns() const {
    return log_warp_columns + log_warps - log_splits;
  }

  // As many rows from `first` on as one launch takes.
  Plan slice(int64_t first) const;

  int groups() const { return groups_of(problem.first.rows); }
  int64_t blocks() const { return product_blocks * problem.batch.count(); }

  Problem problem;
  int log_warp_columns;
  int log_splits;  // of the warps that have the same columns, and take turns along the depth
  int64_t product_blocks;
};

const char* refuse_one_row(const Problem& problem, const Device& device);
const char* refuse_few_rows(const Problem& problem, const Device& device);

// No block shares its depth with another, so a few long columns would leave the GPU idle.
bool fills(const Plan& plan, int least_blocks);

}  // namespace treadle::matmul::streaming
