// What the kernels for one row and for a few accept, and how their warps share out a product.
#pragma once

#include "core/device.h"
#include "matmul/problem.h"

namespace treadle::matmul::streaming {

inline constexpr int log_warps = 3;
inline constexpr int warps = 1 << log_warps;
inline constexpr int tile_lines = 16;  // the dense lines of b, or of b and up, in one instruction
inline constexpr int group_rows = 8;   // of a, in one instruction
inline constexpr int launch_rows = 2 * group_rows;

// Up to this many launches read the weights sooner than another kernel widens them for float32.
inline constexpr int most_mixed_launches = 4;

// What a warp of the kernel for a few rows multiplies at once.
struct Step {
  int groups;  // of rows
  int tiles;   // of lines
  int depth;

  bool operator==(const Step&) const = default;
};

// Each has as many weights in flight as its inputs leave registers for.
inline constexpr Step deep_step{.groups = 1, .tiles = 1, .depth = 256};
inline constexpr Step wide_step{.groups = 1, .tiles = 2, .depth = 128};
inline constexpr Step tall_step{.groups = 2, .tiles = 1, .depth = 128};
inline constexpr Step float_step{.groups = 1, .tiles = 1, .depth = 128};

constexpr Step step_of(const Product& product) {
  if (product.rows > group_rows) return tall_step;
  if (product.is_mixed()) return float_step;
  return product.depth > wide_step.depth ? deep_step : wide_step;
}

// The weights that a warp of the kernel for one row reads at once.
namespace one_row {
inline constexpr int lines = 2;  // one of each side
inline constexpr int step_depth = 512;
}  // namespace one_row

// Every other line of weights: b's or up's under a gate, and otherwise b's even or odd ones.
struct Side {
  // Lines that do not exist repeat the last that does.
  TREADLE_HOST_DEVICE const std::byte* line(unsigned pair) const {
    return data + (pair < last ? pair : last) * stride;
  }

  const std::byte* data;
  int64_t stride;  // in bytes
  unsigned last;
};

// A block lives for microseconds, so the host works out all that it can.
struct Plan {
  // The problem is transposed if that makes a the float32 operand, or else the smaller one.
  static Plan of_one_row(const Problem& given);
  static Plan of_few_rows(const Problem& given);

  TREADLE_HOST_DEVICE constexpr int log_block_columns() const {
    return log_warp_columns + log_warps - log_splits;
  }

  // Counts, within a product, the teams of warps that have the same columns.
  TREADLE_HOST_DEVICE constexpr int team_of(unsigned block, int warp) const {
    return static_cast<int>(block << (log_warps - log_splits)) + (warp >> log_splits);
  }

  // As many rows from `first` on as one launch takes.
  Plan slice(int64_t first) const;

  int64_t blocks() const { return product_blocks * problem.batch.count(); }

  Problem problem;
  Side sides[2];
  bool is_plain;  // its epilogue
  bool rounds;    // a's floats to the weights' type
  int log_warp_columns;
  int log_splits;  // of the warps that have the same columns, and take turns along the depth
  int64_t product_blocks;
};

const char* refuse_one_row(const Problem& problem, const Device& device);
const char* refuse_few_rows(const Problem& problem, const Device& device);

// No block shares its depth with another, so a few long columns would leave the GPU idle.
bool fills(const Plan& plan, const Device& device);

}  // namespace treadle::matmul::streaming
