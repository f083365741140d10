// A problem restated as cuBLASLt calls. Plain host code, which needs no CUDA.
#pragma once

#include <algorithm>

#include "cuda/blas.h"
#include "matmul/problem.h"

namespace treadle::matmul {

// A call takes one batch axis, so the others are a loop of calls. BLAS stores columns, so it is
// given out^T = b^T @ a^T: b is its left operand.
struct GemmPlan {
  // Some algorithms spread the batch over a grid axis that ends here.
  static constexpr int64_t max_batch = 65535;

  explicit GemmPlan(const Problem& problem);

  const char* refusal = nullptr;  // if set, nothing else is
  Product first;                  // transposed, if that is what makes out's rows dense
  Axis strided;
  Batch looped;
  cuda::Gemm gemm;

  // Calls `multiply(gemm, data)` for each call, until it returns false. True if it never did.
  template <class Multiply>
  bool for_each_call(const Multiply& multiply) const {
    cuda::Gemm call = gemm;
    for (int64_t index = 0; index < looped.count(); ++index) {
      for (int64_t done = 0; done < strided.size; done += max_batch) {
        const Product product = first.shifted(looped.offsets(index) + strided.stride * done);
        call.batch = static_cast<int32_t>(std::min(max_batch, strided.size - done));
        const cuda::GemmData data{product.b.data, product.a.data, product.bias.data,
                                  product.out.data};
        if (!multiply(call, data)) return false;
      }
    }
    return true;
  }
};

}  // namespace treadle::matmul
