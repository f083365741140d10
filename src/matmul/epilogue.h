// What turns a product's finished sums into its results, for a GPU thread's floats and for the
// CPU's vectors.
#pragma once

#include "core/activation.h"
#include "matmul/matrix.h"

namespace treadle::matmul {

// result = activation(alpha * sum + bias) * up + beta * out, where up is 1 unless the product is
// gated. A gated product has an activation and nothing else.
struct Epilogue {
  float alpha = 1;
  float beta = 0;
  Matrix bias;  // [rows, columns], of any float dtype: a vector, so one stride is 0
  bool has_bias = false;
  bool has_activation = false;
  Gating gating;

  TREADLE_HOST_DEVICE constexpr bool reads_out() const { return beta != 0; }

  // Whether the results are the sums.
  TREADLE_HOST_DEVICE constexpr bool is_plain() const {
    return alpha == 1 && !has_bias && !has_activation && !reads_out();
  }

  // Finishes sums in place. `bias_of(i)`, `up_of(i)` and `out_of(i)` give what belongs to sum i,
  // and are called only if the formula needs them. `Math` is that of `Activations`. The code holds
  // `count` copies of every activation, so a kernel with many sums loops over a few at a time.
  template <class Math, int count, class BiasOf, class UpOf, class OutOf>
  TREADLE_HOST_DEVICE void finish(typename Math::Value (&sums)[count], const BiasOf& bias_of,
                                  const UpOf& up_of, const OutOf& out_of) const {
    for (int i = 0; i < count; ++i) sums[i] *= alpha;
    if (has_bias) {
      for (int i = 0; i < count; ++i) sums[i] += bias_of(i);
    }
    if (has_activation) {
      with_activation(gating.activation, [&]<Activation activation>() {
        for (int i = 0; i < count; ++i) {
          sums[i] = Activations<Math>::template gated<activation>(sums[i], up_of(i), gating);
        }
      });
    }
    if (reads_out()) {
      for (int i = 0; i < count; ++i) sums[i] += beta * out_of(i);
    }
  }
};

}  // namespace treadle::matmul
