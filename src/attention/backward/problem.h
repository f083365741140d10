// A valid call of attention's backward pass, as its kernels see it. Plain data.
#pragma once

#include <cstdint>

#include "attention/problem.h"

namespace treadle::attention::backward {

// The float32 gradient of an input that is broadcast to [sequence, head, query, key]. An axis of
// size 1 has stride 0, so `at` gives all the scores that shared an element the same address, and
// the element is their sum. No two elements share an address.
struct ScoreGradient {
  float* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  // Its own sizes. In a packed batch the last two may exceed every sequence's.
  int batch = 0;
  int heads = 0;
  int queries = 0;
  int keys = 0;

  TREADLE_HOST_DEVICE constexpr int64_t elements() const {
    return int64_t{batch} * heads * queries * keys;
  }

  // Whether there is anything to write.
  TREADLE_HOST_DEVICE explicit constexpr operator bool() const { return elements() != 0; }

  TREADLE_HOST_DEVICE constexpr float* at(int sequence, int head, int query = 0,
                                          int key = 0) const {
    return data +
           (sequence * batch_stride + head * head_stride + query * query_stride + key * key_stride);
  }
};

// Kernels write every element of every gradient, whatever it held before. It is 0 for rows of no
// sequence (padding, keys before `kv_starts`, rows outside the offsets, a sequence with a fault),
// and for queries, keys and bias that take part in no visible score. In rows of no sequence every
// input may hold NaN, also `out`, `lse`, `d_out` and `d_lse`.
//
// `out` and `lse` may be those of a longer sequence, of which k and v are a shard: the weights are
// exp(score - lse), and are never normalised again. gradient.h has the arithmetic.
struct Problem {
  // Its `out` and `lse` are inputs, and both are present. It has no page table and no quantized
  // cache. `splits` is 0 and `batch_invariant` is false.
  attention::Problem forward;

  View d_out;       // like `out`, of `forward.out_dtype`
  View d_lse;       // like `lse`; null data if it is zero
  View dq, dk, dv;  // of `forward.dtype`, with any strides: they may be views of one fused tensor
  ScoreGradient d_bias;
  ScoreGradient d_sinks;       // [sequence, head]
  bool deterministic = false;  // whether the same call must give the same bits

  // Without scores, all is 0 but `d_sinks`. Only a device's last kernel need serve such a call, in
  // which `forward.heads` or `forward.kv_heads` may be 0.
  TREADLE_HOST_DEVICE constexpr bool has_scores() const {
    return forward.batch != 0 && forward.heads != 0 && forward.queries.rows != 0 &&
           forward.keys.rows != 0;
  }

  // A packed batch's keys before its first offset, or else those after its last.
  TREADLE_HOST_DEVICE constexpr Rows unclaimed_keys(bool before) const {
    return forward.keys.unclaimed(before, forward.batch);
  }

  constexpr bool empty() const {
    const bool has_keys =
        forward.keys.rows != 0 && forward.kv_heads != 0 && (forward.batch != 0 || forward.packed);
    return forward.empty() && !has_keys && !d_bias && !d_sinks;
  }
};

}  // namespace treadle::attention::backward
