// A row as vectors, for the forward and the backward pass.
#pragma once

#include <cstdint>

#include "cpu/runs.h"
#include "cpu/simd.h"
#include "norm/problem.h"

namespace treadle::norm::TREADLE_ISA {

using cpu::lanes;
using cpu::Vec;

// Sums are carried in float64 from one such stretch to the next, so long rows lose no accuracy.
inline constexpr int64_t longest_stretch = 16384;

template <class Element, bool dense>
struct Row {
  Element* data;
  int64_t stride;

  TREADLE_INLINE Vec load(int64_t at, int count) const {
    if constexpr (!dense) return cpu::load_strided(data + at * stride, stride, count);
    cpu::prefetch_ahead(data + at);
    return count == lanes ? cpu::load(data + at) : cpu::load_first(data + at, count);
  }

  TREADLE_INLINE void store(int64_t at, int count, Vec v) const {
    if constexpr (!dense) return cpu::store_strided(data + at * stride, stride, v, count);
    cpu::prefetch_ahead(data + at);
    count == lanes ? cpu::store(data + at, v) : cpu::store_first(data + at, v, count);
  }
};

// Calls `body(at, count)`. Only the last call can have fewer than `lanes` elements.
template <class Body>
TREADLE_INLINE void for_each_vector(int64_t at, int64_t end, const Body& body) {
  for (; at + lanes <= end; at += lanes) body(at, lanes);
  if (at < end) body(at, static_cast<int>(end - at));
}

// The weights as floats with their offset, padded to whole vectors.
inline void read_weights(const Weight& weight, int64_t columns, float* weights) {
  cpu::read_floats(weight.dtype, weight.data, weight.stride, columns, weights);
  for_each_vector(0, columns, [&](int64_t at, int count) TREADLE_INLINE_LAMBDA {
    cpu::store(weights + at, cpu::load_first(weights + at, count) + weight.offset);
  });
}

}  // namespace treadle::norm::TREADLE_ISA
