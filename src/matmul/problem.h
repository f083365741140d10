// What kernels see of a valid `matmul` or `linear` call.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "matmul/batch.h"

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
};

// out = a @ b + bias.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;  // may be 0
  Matrix a;           // [rows, depth]
  Matrix b;           // [depth, columns], of a's dtype
  Matrix out;         // [rows, columns], of a's dtype or float32
  Matrix bias;        // [rows, columns], of any float dtype: a vector, so one stride is 0
  bool has_bias = false;

  TREADLE_HOST_DEVICE constexpr Product shifted(const Offsets& by) const {
    Product product = *this;
    product.a = a.shifted(by.a);
    product.b = b.shifted(by.b);
    product.out = out.shifted(by.out);
    return product;
  }
};

// One product for each index of the batch.
struct Problem {
  Product first;
  Batch batch;

  bool empty() const { return first.rows == 0 || first.columns == 0; }

  TREADLE_HOST_DEVICE constexpr Product product(int64_t index) const {
    return first.shifted(batch.offsets(index));
  }

  // The same results, as out^T = b^T @ a^T + bias^T.
  Problem transposed() const;

  // Leaves the same results in as few, and as large, products as the strides allow: joins batch
  // axes, and turns those on which b repeats into rows, and those on which a repeats into columns.
  void fold();
};

}  // namespace treadle::matmul
