// What comes before and after the sums, in both CPU products: x as floats, and out from them.
#pragma once

#include <algorithm>

#include "quantized/cpu/expand.h"

namespace treadle::quantized::inline TREADLE_ISA {

// The sums are over this many inputs, and are taken for a multiple of this many outputs.
inline int64_t summed_depth(const Weight& weight) {
  return weight.format == Format::exl3 ? weight.padded_depth() : weight.depth;
}
inline int64_t column_step(const Weight& weight) {
  return weight.format == Format::exl3 ? exl3::rotation : 32;
}

// A block of what `weight`'s values are multiplied by: x, or for EXL3 B(x * suh) with its padding.
inline void read_inputs(const Problem& problem, const Weight& weight, matmul::Block block,
                        Floats floats) {
  const int64_t padded = block.columns;
  block.columns = std::min(padded, problem.depth - block.first_column);
  matmul::read_block({}, problem.x, block, floats);
  for (int64_t row = 0; weight.format == Format::exl3 && row < block.rows; ++row) {
    multiply(floats.row(row), padded, weight.suh + block.first_column);
    std::fill(floats.row(row) + block.columns, floats.row(row) + padded, 0.0F);
    rotate(floats.row(row), padded);
  }
}

// Finishes a block of each projection's sums, whole steps wide, and writes what out has of it.
inline void write_outputs(const Problem& problem, matmul::Block block, Floats sums, Floats ups) {
  for (int index = 0; problem.format() == Format::exl3 && index < problem.projections(); ++index) {
    for (int64_t row = 0; row < block.rows; ++row) {
      float* floats = (index == 0 ? sums : ups).row(row);
      rotate(floats, block.columns);
      multiply(floats, block.columns, problem.projection(index).svh + block.first_column);
    }
  }
  block.columns = std::min(block.columns, problem.columns - block.first_column);
  matmul::write_block(
      {.out = problem.out, .is_gated = problem.is_gated, .epilogue = problem.epilogue}, block, sums,
      ups);
}

}  // namespace treadle::quantized::inline TREADLE_ISA
