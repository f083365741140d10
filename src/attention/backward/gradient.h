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

#include <cmath>

#include "core/integer.h"

namespace treadle::attention::backward {

// What a row's scores need of its query. The default is for a row of no sequence.
struct RowTerms {
  float shift = INFINITY;  // a weight is exp(min(score - shift, 0))
  float delta = 0;

  // A row that saw no key has no weights, whatever its `d_lse` is.
  //
  // A huge lse is too coarse to tell its row's largest score from one that is far below, so that a
  // score which rounds differently here than in the forward pass would get a weight of infinity or
  // of 0. The `min` prevents the first, and lowering the lse by a few roundings the second.
  TREADLE_HOST_DEVICE static RowTerms of(float lse, float d_out_dot_out, float d_lse) {
    constexpr float huge = 0x1p15f;
    constexpr float roundings = 0x1p-21f;
    if (lse == -INFINITY) return {};
    const float size = fabsf(lse);
    return {size < huge ? lse : lse - size * roundings, d_out_dot_out - d_lse};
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
  return 1.0f - tanh * tanh;
}

}  // namespace treadle::attention::backward
