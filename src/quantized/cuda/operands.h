// What the GPU's kernels for quantized weights ask of their operands, and how they see them.
#pragma once

#include <cstdint>

#include "matmul/cuda/alignment.h"
#include "quantized/problem.h"

namespace treadle::quantized {

using matmul::has_aligned_rows;

// Places in a row of weights, and in its bytes, have 32 bits.
inline constexpr int64_t most_gguf_depth = int64_t{1} << 30;

inline const char* refuse_gguf(const Weight& weight) {
  if (weight.format != Format::gguf) return "needs GGUF weights";
  return weight.depth <= most_gguf_depth ? nullptr : "needs a K of up to 2^30";
}

// The same product, on weights of x's dtype that are nowhere yet.
inline matmul::Problem dense_of(const Problem& problem) {
  matmul::Problem dense;
  dense.first = {.rows = problem.rows,
                 .columns = problem.columns,
                 .depth = problem.depth,
                 .a = problem.x,
                 .b = {.dtype = problem.x.dtype},
                 .up = {},
                 .out = problem.out,
                 .is_gated = problem.is_gated,
                 .precision = problem.precision,
                 .epilogue = problem.epilogue};
  return dense;
}

}  // namespace treadle::quantized
