#include "matmul/cpu/blocks.h"

#include <algorithm>

#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace treadle::matmul::inline TREADLE_ISA {
namespace {

using namespace cpu;

int lanes_left(int64_t count) { return static_cast<int>(std::min<int64_t>(count, lanes)); }

// Up to one vector of the `count` elements that are left.
template <class Element>
TREADLE_INLINE Vec load_next(const Element* source, int64_t stride, int64_t count) {
  if (stride != 1) return load_strided(source, stride, lanes_left(count));
  return count >= lanes ? load(source) : load_first(source, static_cast<int>(count));
}

template <class Element>
void read_rows(const Element* source, int64_t row_stride, int64_t column_stride, int64_t rows,
               int64_t columns, Floats floats) {
  for (int64_t row = 0; row < rows; ++row, source += row_stride) {
    for (int64_t at = 0; at < columns; at += lanes) {
      store(floats.row(row) + at,
            load_next(source + at * column_stride, column_stride, columns - at));
    }
  }
}

// Reads `lanes` dense columns side by side, a square at a time. `rows` is a multiple of `lanes`.
template <class Element>
void read_columns(const Element* source, int64_t column_stride, int64_t rows, int columns,
                  Floats floats) {
  for (int64_t row = 0; row < rows; row += lanes) {
    Vec square[lanes];
    unroll<lanes>([&](auto column) TREADLE_INLINE_LAMBDA {
      square[column] = column < columns ? load(source + column * column_stride + row) : Vec{};
    });
    transpose(square);
    unroll<lanes>([&](auto i) TREADLE_INLINE_LAMBDA { store(floats.row(row + i), square[i]); });
  }
}

}  // namespace

void read_block(const Matrix& matrix, const Block& block, Floats floats) {
  with_element(matrix.dtype, [&]<class Element>(Element) {
    const Element* source = reinterpret_cast<const Element*>(matrix.data) +
                            matrix.offset(block.first_row, block.first_column);
    const bool has_dense_columns = matrix.row_stride == 1 && matrix.column_stride != 1;
    const int64_t squared = has_dense_columns ? block.rows / lanes * lanes : 0;
    for (int64_t at = 0; squared > 0 && at < block.columns; at += lanes) {
      read_columns(source + matrix.offset(0, at), matrix.column_stride, squared,
                   lanes_left(block.columns - at), {floats.data + at, floats.pitch});
    }
    read_rows(source + matrix.offset(squared, 0), matrix.row_stride, matrix.column_stride,
              block.rows - squared, block.columns, {floats.row(squared), floats.pitch});
  });
}

void prefetch_block(const Matrix& matrix, const Block& block, int64_t part, int64_t parts) {
  const bool by_rows = matrix.column_stride == 1;
  if (!by_rows && matrix.row_stride != 1) return;
  const Matrix corner = matrix.shifted(matrix.offset(block.first_row, block.first_column));
  const int64_t lines = by_rows ? block.rows : block.columns;
  const int64_t step = by_rows ? matrix.row_stride : matrix.column_stride;
  const int64_t bytes = (by_rows ? block.columns : block.rows) * size_of(matrix.dtype);
  for (int64_t line = lines * part / parts; line < lines * (part + 1) / parts; ++line) {
    const std::byte* start = corner.shifted(line * step).data;
    for (int64_t at = 0; at < bytes; at += cache_line_bytes) {
      __builtin_prefetch(start + at, /*write=*/0, /*locality=*/2);
    }
  }
}

void write_block(const Product& product, const Block& block, Floats sums) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const auto start = [&](const Matrix& matrix) {
      return matrix.shifted(matrix.offset(block.first_row + row, block.first_column)).data;
    };
    float* values = sums.row(row);
    if (product.epilogue.has_bias) {
      with_element(product.epilogue.bias.dtype, [&]<class Element>(Element) {
        const auto* bias = reinterpret_cast<const Element*>(start(product.epilogue.bias));
        const int64_t stride = product.epilogue.bias.column_stride;
        for (int64_t at = 0; at < block.columns; at += lanes) {
          store(values + at,
                load(values + at) + load_next(bias + at * stride, stride, block.columns - at));
        }
      });
    }
    write_floats(product.out.dtype, start(product.out), product.out.column_stride, block.columns,
                 values);
  }
}

}  // namespace treadle::matmul::inline TREADLE_ISA
