// A problem restated as cuBLASLt calls. Plain host code, which needs no CUDA.
#pragma once

#include <algorithm>

#include "cuda/blas.h"
#include "matmul/problem.h"

namespace treadle::matmul {

// How much of a problem one call takes, or where such a piece starts.
struct Piece {
  int64_t matrices = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

// A call takes one batch axis, so the others are a loop of calls. BLAS stores columns, so it is
// given out^T = b^T @ a^T: b is its left operand.
struct GemmPlan {
  // Some algorithms spread the batch over a grid axis that ends here.
  static constexpr int64_t max_batch = 65535;

  // Some keep offsets in 32 bits and then access the wrong memory, so a call is given fewer bytes
  // of each tensor than this, from its first element to its last.
  static constexpr int64_t max_span = int64_t{1} << 31;

  explicit GemmPlan(const Problem& problem, int64_t span_limit = max_span);

  const char* refusal = nullptr;  // if set, nothing else is
  Product first;                  // transposed, if that is what makes out's rows dense
  Axis strided;
  Batch looped;
  Piece piece;
  cuda::Gemm gemm;  // of a whole piece

  // Calls `multiply(gemm, data)` for each call, until it returns false. True if it never did.
  template <class Multiply>
  bool for_each_call(const Multiply& multiply) const {
    const auto multiply_piece = [&](int64_t index, const Piece& start) {
      cuda::Gemm call = gemm;
      call.batch = static_cast<int32_t>(std::min(piece.matrices, strided.size - start.matrices));
      call.n = std::min(piece.rows, first.rows - start.rows);
      call.m = std::min(piece.columns, first.columns - start.columns);
      const Product product = first.shifted(looped.offsets(index) + offsets_of(start));
      const Matrix bias = first.epilogue.bias.shifted(first.epilogue.bias.offset(0, start.columns));
      return multiply(call,
                      cuda::GemmData{product.b.data, product.a.data, bias.data, product.out.data});
    };
    for (int64_t index = 0; index < looped.count(); ++index) {
      for (int64_t matrix = 0; matrix < strided.size; matrix += piece.matrices) {
        for (int64_t row = 0; row < first.rows; row += piece.rows) {
          for (int64_t column = 0; column < first.columns; column += piece.columns) {
            if (!multiply_piece(index, {matrix, row, column})) return false;
          }
        }
      }
    }
    return true;
  }

  Offsets offsets_of(const Piece& start) const {
    return strided.stride * start.matrices + Offsets{first.a.offset(start.rows, 0),
                                                     first.b.offset(0, start.columns),
                                                     first.out.offset(start.rows, start.columns)};
  }
};

}  // namespace treadle::matmul
