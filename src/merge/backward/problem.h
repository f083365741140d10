// A valid call of `merge_attention_backward`. Plain data, which GPU kernels take by value.
#pragma once

#include <array>
#include <cmath>

#include "merge/problem.h"

namespace treadle::merge::backward {

// Asks for the gradients of parts `first` up to `end`, which are at most `capacity`.
template <int capacity>
struct Gradients {
  merge::Problem forward;  // its `result` is d_out, and d_lse if that is given
  int first = 0;
  int end = 0;
  std::array<Part, capacity> d_parts{};

  bool empty() const { return forward.empty(); }

  // For one row. `spread(part, d_part, has_keys, weight)` writes weight * d_out to `d_part` unless
  // that is null, and returns the dot product of d_out and the part. Unless the row `has_keys`
  // in the part, it reads neither, and both results are 0. Of the threads that share the row, one
  // `leads`.
  template <class Spread>
  TREADLE_HOST_DEVICE void differentiate(const Index& row, bool leads, const Spread& spread) const {
    const float top = forward.largest_lse(row);
    const auto share = [&](float lse) { return lse == no_keys ? 0 : expf(lse - top); };
    float sum = 0;
    for (int at = 0; at < forward.count; ++at) sum += share(forward.parts[at].lse_at(row));
    const float factor = sum == 0 ? 0 : 1 / sum;

    // Each d_lse holds its part's dot product until their weighted mean is known.
    float mean = 0;
    for (int at = 0; at < forward.count; ++at) {
      const float lse = forward.parts[at].lse_at(row);
      const float weight = share(lse) * factor;
      const Part* d_part = at >= first && at < end ? &d_parts[at - first] : nullptr;
      const float product = spread(forward.parts[at], d_part, lse != no_keys, weight);
      mean += weight * product;
      if (leads && d_part != nullptr) d_part->lse_at(row) = product;
    }
    if (!leads) return;

    const float d_lse = forward.result.lse.data != nullptr ? forward.result.lse_at(row) : 0;
    for (int at = first; at < end; ++at) {
      const float lse = forward.parts[at].lse_at(row);
      float& gradient = d_parts[at - first].lse_at(row);
      gradient = lse == no_keys ? 0 : share(lse) * factor * (gradient - mean + d_lse);
    }
  }
};

using Problem = Gradients<max_parts>;

}  // namespace treadle::merge::backward
