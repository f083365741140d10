// A product whose weights are expanded into the workspace a piece at a time, each piece being
// multiplied by the best kernel of `matmul` or `gated_linear`. Plain host code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/kernel.h"
#include "quantized/problem.h"

namespace treadle::quantized {

// Pieces start on multiples of this, which the dense kernels' tiles divide.
inline constexpr int64_t piece_step = 256;

// Smaller pieces would each end in a partly filled wave of tiles.
inline constexpr int64_t most_piece_bytes = int64_t{128} << 20;

// Writes some columns of projection 0 or 1 to a [depth, columns] matrix with aligned lines.
using Expand = std::function<void(int projection, int64_t first_column, int64_t columns,
                                  const Matrix& target)>;

// Of `dense`'s b, only the dtype counts, and the order: pieces have dense rows if its
// `column_stride` is 1, and otherwise dense columns.
size_t workspace_in_pieces(const matmul::Problem& dense, const Device& device,
                           int64_t piece_bytes = most_piece_bytes);
void multiply_in_pieces(const matmul::Problem& dense, const Expand& expand, const Launch& launch,
                        int64_t piece_bytes = most_piece_bytes);

}  // namespace treadle::quantized
