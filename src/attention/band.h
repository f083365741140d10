// Which keys each query of one sequence sees. Every back end masks and skips tiles through this.
#pragma once

#include <cstdint>

#include "core/integer.h"

namespace treadle::attention {

enum class Masking : uint8_t { none, causal_bottom_right, causal_top_left };

// Query i sees keys [0, key_end(i)), which never shrinks as i grows. So every row of a tile sees
// the keys before its first row's end, and none sees those from its last row's end.
struct Band {
  int keys;
  int reach;  // query i sees no key from i + reach on

  TREADLE_HOST_DEVICE static constexpr Band of(Masking masking, int queries, int keys) {
    if (masking == Masking::causal_bottom_right) return {keys, keys - queries + 1};
    return {keys, masking == Masking::causal_top_left ? 1 : keys};
  }

  TREADLE_HOST_DEVICE constexpr int key_end(int query) const {
    const int end = query + reach;
    return end < 0 ? 0 : end < keys ? end : keys;
  }
};

}  // namespace treadle::attention
