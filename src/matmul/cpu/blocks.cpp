#include "matmul/cpu/blocks.h"

#include <algorithm>

#include "cpu/activation.h"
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

void round_block(DType dtype, const Block& block, Floats floats) {
  with_element(dtype, [&]<class Element>(Element) {
    for (int64_t row = 0; row < block.rows; ++row) {
      for (float* at = floats.row(row); at < floats.row(row) + block.columns; at += lanes) {
        store(at, widen<Element>(narrow<Element>(load(at))));
      }
    }
  });
}

// Up to one vector of the `count` elements that are left in a row.
TREADLE_INLINE Vec load_next(const Matrix& matrix, int64_t row, int64_t column, int64_t count) {
  return with_element(matrix.dtype, [&]<class Element>(Element) TREADLE_INLINE_LAMBDA {
    return load_next(reinterpret_cast<const Element*>(matrix.data) + matrix.offset(row, column),
                     matrix.column_stride, count);
  });
}

void finish_row(const Product& product, int64_t row, const Block& block, float* sums,
                const float* ups) {
  for (int64_t at = 0; at < block.columns; at += lanes) {
    const auto reader = [&](const Matrix& matrix) {
      return
          [&](int) { return load_next(matrix, row, block.first_column + at, block.columns - at); };
    };
    Vec values[] = {load(sums + at)};
    product.epilogue.finish<ActivationMath>(
        values, reader(product.epilogue.bias),
        [&](int) { return product.is_gated ? load(ups + at) : splat(1); }, reader(product.out));
    store(sums + at, values[0]);
  }
}

}  // namespace

void read_block(const Product& product, const Matrix& operand, const Block& block, Floats floats) {
  with_element(operand.dtype, [&]<class Element>(Element) {
    const Element* source = reinterpret_cast<const Element*>(operand.data) +
                            operand.offset(block.first_row, block.first_column);
    const int64_t squared = operand.has_dense_columns() ? block.rows / lanes * lanes : 0;
    for (int64_t at = 0; squared > 0 && at < block.columns; at += lanes) {
      read_columns(source + operand.offset(0, at), operand.column_stride, squared,
                   lanes_left(block.columns - at), {floats.data + at, floats.pitch});
    }
    read_rows(source + operand.offset(squared, 0), operand.row_stride, operand.column_stride,
              block.rows - squared, block.columns, {floats.row(squared), floats.pitch});
  });
  if (product.rounds(operand)) round_block(product.common_dtype(), block, floats);
}

void write_block(const Product& product, const Block& block, Floats sums, Floats ups) {
  const Matrix& out = product.out;
  for (int64_t index = 0; index < block.rows; ++index) {
    const int64_t row = block.first_row + index;
    if (!product.epilogue.is_plain())
      finish_row(product, row, block, sums.row(index), ups.row(index));
    write_floats(out.dtype, out.shifted(out.offset(row, block.first_column)).data,
                 out.column_stride, block.columns, sums.row(index));
  }
}

}  // namespace treadle::matmul::inline TREADLE_ISA
