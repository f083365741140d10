// A strided view of one matrix.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace treadle::matmul {

// Strides are in elements, of any sign. That of an axis of size 1 means nothing.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  TREADLE_HOST_DEVICE constexpr int64_t offset(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
  TREADLE_HOST_DEVICE constexpr Matrix shifted(int64_t elements) const {
    return {data + elements * size_of(dtype), dtype, row_stride, column_stride};
  }
  TREADLE_HOST_DEVICE constexpr Matrix transposed() const {
    return {data, dtype, column_stride, row_stride};
  }
  // Whether it is stored column by column.
  TREADLE_HOST_DEVICE constexpr bool has_dense_columns() const {
    return row_stride == 1 && column_stride != 1;
  }
  TREADLE_HOST_DEVICE float read(int64_t row, int64_t column) const {
    return read_float(data, dtype, offset(row, column));
  }
};

}  // namespace treadle::matmul
