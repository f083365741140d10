// The arithmetic of the backward pass, for one row and for one score.
//
//   delta     = d_out . out - d_lse                      for each query
//   weight    = exp(score - lse)                         0 if the score is hidden
//   kept      = 1 / (1 - dropout), or 0 if it is dropped
//   d_score   = weight * (kept * d_out . v - delta)      which is also d_bias
//   d_product = d_score * (1 - tanh^2)                   or d_score, without a softcap
//   dv = sum of kept * weight * d_out     dq = scale * sum of d_product * k
//   d_sinks = -sum of exp(sink - lse) * delta            dk = scale * sum of d_product * q
#pragma once

#include <cfloat>
#include <cmath>

#include "core/integer.h"

namespace treadle::attention::backward {

// What a row's scores need of its query. The default is for a row of no sequence.
struct RowTerms {
  float shift = INFINITY;  // a weight is exp(min(score - shift, 0))
  float delta = 0;

  // A row that saw no key has no weights, whatever its `d_lse` is.
  //
  // A huge score, summed in another order than in the forward pass, may lie far to either side of
  // an lse that it alone made, and would get a weight of infinity or of 0. The `min` prevents the
  // first. Once neighbouring floats are too far apart to share weight anyway, lowering the lse by
  // all that a sum can be off prevents the second.
  TREADLE_HOST_DEVICE static RowTerms of(float lse, float d_out_dot_out, float d_lse) {
    if (lse == -INFINITY) return {};
    const float size = fabsf(lse);
    const float lowered = lse - size * 0x1p-16F;
    return {size < 0x1p20F ? lse : fmaxf(lowered, -FLT_MAX), d_out_dot_out - d_lse};
  }

  TREADLE_HOST_DEVICE float weight(float score) const {
    const float exponent = score - shift;
    return score == -INFINITY ? 0 : expf(exponent > 0 ? 0 : exponent);
  }

  // The row's term of `d_sinks`.
  TREADLE_HOST_DEVICE float d_sink(float sink) const { return -weight(sink) * delta; }
};

// `Value` is a float or a vector of them. `d_weight` is kept * d_out . v.
template <class Value>
TREADLE_HOST_DEVICE constexpr Value d_score(Value weight, Value d_weight, Value delta) {
  return weight * (d_weight - delta);
}

// The derivative of softcap * tanh(x / softcap), from that tanh.
template <class Value>
TREADLE_HOST_DEVICE constexpr Value softcap_slope(Value tanh) {
  return 1.0F - tanh * tanh;
}

}  // namespace treadle::attention::backward
