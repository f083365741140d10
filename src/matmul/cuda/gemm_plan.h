// A problem restated as cuBLASLt calls. Plain host code, which needs no CUDA.
#pragma once

#include <algorithm>

#include "cuda/blas.h"
#include "matmul/problem.h"

namespace treadle::matmul {

// Why cuBLASLt cannot apply the epilogue of a product whose out has dense rows, or null if it can.
const char* refuse_epilogue(const Product& product);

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

  // Calls `multiply(gemm, data, part)` for each call, where `part` is the same work as a problem.
  template <class Multiply>
  void for_each_call(const Multiply& multiply) const {
    const auto multiply_piece = [&](int64_t index, const Piece& start) {
      Problem part{first.shifted(looped.offsets(index) + offsets_of(start))};
      Product& product = part.first;
      Epilogue& epilogue = product.epilogue;
      cuda::Gemm call = gemm;
      call.batch = static_cast<int32_t>(std::min(piece.matrices, strided.size - start.matrices));
      call.n = product.rows = std::min(piece.rows, first.rows - start.rows);
      call.m = product.columns = std::min(piece.columns, first.columns - start.columns);
      part.batch.push({call.batch, strided.stride});
      epilogue.bias = epilogue.bias.shifted(epilogue.bias.offset(0, start.columns));
      multiply(call,
               cuda::GemmData{product.b.data, product.a.data, epilogue.bias.data, product.out.data,
                              epilogue.alpha, epilogue.beta},
               part);
    };
    for (int64_t index = 0; index < looped.count(); ++index) {
      for (int64_t matrix = 0; matrix < strided.size; matrix += piece.matrices) {
        for (int64_t row = 0; row < first.rows; row += piece.rows) {
          for (int64_t column = 0; column < first.columns; column += piece.columns) {
            multiply_piece(index, {matrix, row, column});
          }
        }
      }
    }
  }

  Offsets offsets_of(const Piece& start) const {
    return strided.stride * start.matrices + Offsets{first.a.offset(start.rows, 0),
                                                     first.b.offset(0, start.columns),
                                                     first.out.offset(start.rows, start.columns)};
  }
};

}  // namespace treadle::matmul
