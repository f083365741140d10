// Whether a kernel can use the widest accesses on an operand.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/walk.h"
#include "matmul/batch.h"
#include "matmul/matrix.h"

namespace treadle::matmul {

// Whether each of `rows` rows is dense, and starts on a multiple of 16 bytes.
inline bool has_aligned_rows(const Matrix& matrix, int64_t rows) {
  return matrix.column_stride == 1 && cuda::is_aligned(matrix.data) &&
         (rows == 1 || matrix.row_stride * size_of(matrix.dtype) % cuda::widest_access == 0);
}

// The same, in each of an operand's matrices.
inline bool has_aligned_rows(const Matrix& first, int64_t rows, const Batch& batch,
                             int64_t Offsets::*operand) {
  return has_aligned_rows(first, rows) && std::ranges::all_of(batch.axes, [&](const Axis& axis) {
           return axis.stride.*operand * size_of(first.dtype) % cuda::widest_access == 0;
         });
}

}  // namespace treadle::matmul
