// Moves blocks of a product's matrices, of any dtype and strides, to and from rows of floats.
#pragma once

#include <cstdint>

#include "matmul/problem.h"

namespace treadle::matmul::inline TREADLE_ISA {

// A rectangle of a matrix.
struct Block {
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
};

// Rows that are `pitch` floats apart, each with room for a whole number of vectors.
struct Floats {
  float* data;
  int64_t pitch;

  float* row(int64_t index) const { return data + index * pitch; }
};

// Reads from one of the product's operands, and fills each row's last vector with zeros.
void read_block(const Product& product, const Matrix& operand, const Block& block, Floats floats);

// Applies the epilogue to a block of finished sums, and writes them to out. Only a gated product
// has `ups`.
void write_block(const Product& product, const Block& block, Floats sums, Floats ups);

}  // namespace treadle::matmul::inline TREADLE_ISA
