// Which keys each query of one sequence sees. Every back end masks and skips tiles through this.
#pragma once

#include <cstdint>

#include "core/integer.h"

namespace treadle::attention {

// Rows (of a sequence, or of a whole packed batch), sequences, heads and the offsets of a shard
// each stay below this, so a sum of two and a tile is an int. Memory offsets are 64-bit.
inline constexpr int max_count = (1 << 30) - (1 << 16);

// What all sequences of a call share: query i sees keys [c - left, c + right] around its diagonal
// c. A causal mask is right = 0.
struct Masking {
  static constexpr int64_t open = int64_t{1} << 32;  // farther than any key from any diagonal

  int64_t left = open;
  int64_t right = open;
  int shift = 0;  // q_offset - k_offset
  bool top_left = false;

  // Of query 0. That of query i is i + this, and its distance from any key is an int.
  TREADLE_HOST_DEVICE constexpr int diagonal(int queries, int keys) const {
    return top_left ? shift : shift + (keys - queries);
  }
};

// Query i sees keys [key_begin(i), key_end(i)). Neither shrinks as i grows, and begin <= end. So a
// tile's rows all see [key_begin(last row), key_end(first row)), and none sees a key outside
// [key_begin(first row), key_end(last row)). Queries may run up to 2^16 past the sequence's last.
//
// Memory outside keys [start, keys) is not the problem's: it may hold NaN.
struct Band {
  static constexpr int far_behind = -(1 << 30);

  int keys = 0;
  int reach = 0;         // query i sees no key from i + reach on,
  int lag = far_behind;  // none before i + lag,
  int start = 0;         // and none before this, which is at most `keys`

  TREADLE_HOST_DEVICE static constexpr Band of(const Masking& masking, int queries, int keys,
                                               int start = 0) {
    const int64_t diagonal = masking.diagonal(queries, keys);
    return {keys, narrow(diagonal + masking.right + 1, keys), narrow(diagonal - masking.left, keys),
            start < keys ? start : keys};
  }

  TREADLE_HOST_DEVICE constexpr int key_begin(int query) const { return inside(query + lag); }
  TREADLE_HOST_DEVICE constexpr int key_end(int query) const { return inside(query + reach); }

  // The same band, counting queries from `query` on.
  TREADLE_HOST_DEVICE constexpr Band from(int query) const {
    return {keys, reach + query, lag + query, start};
  }

 private:
  TREADLE_HOST_DEVICE static constexpr int narrow(int64_t key, int keys) {
    return key < far_behind ? far_behind : key < keys ? static_cast<int>(key) : keys;
  }

  TREADLE_HOST_DEVICE constexpr int inside(int key) const {
    const int before_end = key < keys ? key : keys;
    return before_end > start ? before_end : start;
  }
};

}  // namespace treadle::attention
