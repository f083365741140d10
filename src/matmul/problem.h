// What kernels see of a valid `matmul`, `linear` or `gated_linear` call.
#pragma once

#include <cstdint>

#include "matmul/batch.h"
#include "matmul/epilogue.h"
#include "matmul/matrix.h"

namespace treadle::matmul {

// What becomes of a float32 operand. Sums are float32 whichever it is.
enum class Precision : uint8_t {
  exact,   // it keeps its range and its digits
  tf32,    // a kernel may round it to TF32
  narrow,  // every kernel rounds it to its partner's 16-bit type, to nearest
};

// out = epilogue(a @ b), or if it is gated, out = activation(a @ b) * (a @ up).
//
// The operands have one dtype, or one of them is float32. `out` is float32, or has the dtype of a
// 16-bit operand.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;  // may be 0
  Matrix a;           // [rows, depth]
  Matrix b;           // [depth, columns]
  Matrix up;          // [depth, columns], of b's dtype but with strides of its own
  Matrix out;         // [rows, columns]
  bool is_gated = false;
  Precision precision = Precision::exact;  // exact wherever another would change nothing
  Epilogue epilogue;

  TREADLE_HOST_DEVICE constexpr int projections() const { return is_gated ? 2 : 1; }
  TREADLE_HOST_DEVICE constexpr bool is_mixed() const { return a.dtype != b.dtype; }

  // The narrowest dtype that holds both operands, after any rounding that `narrow` asks for.
  TREADLE_HOST_DEVICE constexpr DType common_dtype() const {
    if (!is_mixed()) return a.dtype;
    if (precision != Precision::narrow) return DType::float32;
    return a.dtype == DType::float32 ? b.dtype : a.dtype;
  }

  // Whether this operand is rounded to `common_dtype()` before it is multiplied.
  TREADLE_HOST_DEVICE constexpr bool rounds(const Matrix& operand) const {
    return precision == Precision::narrow && operand.dtype == DType::float32;
  }

  // A gated product's weights are the same throughout a batch.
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

  // The same results, as out^T = epilogue(b^T @ a^T). Not for a gated product.
  Problem transposed() const;

  // Leaves the same results in as few, and as large, products as the strides allow: joins batch
  // axes, and turns those on which b repeats into rows, and those on which a repeats into columns.
  void fold();
};

}  // namespace treadle::matmul
