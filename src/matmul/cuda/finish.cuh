// A GPU thread's epilogue, for kernels that hold their sums in any layout.
#pragma once

#include "cuda/activation.cuh"
#include "matmul/problem.h"

namespace treadle::matmul {

// Finishes the sums of one row of out, from `column` on. `ups` are read only if the product is
// gated. The row and the first column lie inside out; the results beyond its edge mean nothing.
template <int count>
__device__ __forceinline__ void finish_run(const Product& product, int64_t row, int64_t column,
                                           float (&sums)[count], const float (&ups)[count]) {
  const auto reader = [&](const Matrix& matrix) {
    return [&](int i) { return matrix.read(row, min(column + i, product.columns - 1)); };
  };
  product.epilogue.finish<cuda::ActivationMath>(
      sums, reader(product.epilogue.bias), [&](int i) { return product.is_gated ? ups[i] : 1.0F; },
      reader(product.out));
}

}  // namespace treadle::matmul
