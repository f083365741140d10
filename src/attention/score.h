// The options that act on single scores. Queries and keys count from their sequence's first.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/band.h"
#include "attention/dropout.h"
#include "core/dtype.h"
#include "core/integer.h"

namespace treadle::attention {

// An input broadcast to [sequence, head, query, key], with strides in elements.
struct ScoreView {
  const void* data = nullptr;  // null if it is absent or empty, and perhaps when planning
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;
  DType dtype = DType::float32;
  bool given = false;

  TREADLE_HOST_DEVICE explicit constexpr operator bool() const { return given; }

  TREADLE_HOST_DEVICE constexpr int64_t index(int sequence, int head, int query = 0,
                                              int key = 0) const {
    return sequence * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }

  // Of slopes, sinks and bias, which have any floating-point dtype.
  TREADLE_HOST_DEVICE float value(int64_t index) const { return read_float(data, dtype, index); }

  // Of masks, which have one byte an element. Any but zero is true.
  TREADLE_HOST_DEVICE bool shows(int64_t index) const {
    return static_cast<const uint8_t*>(data)[index] != 0;
  }
};

// How much of a rectangle of scores a block mask shows.
enum class Coverage : uint8_t { none, some, all };

// A mask with one element for each block of `queries` x `keys` scores.
struct BlockMask {
  ScoreView blocks;
  int queries = 1;  // max_count where the mask is broadcast, as is `keys`
  int keys = 1;

  TREADLE_HOST_DEVICE explicit constexpr operator bool() const { return blocks.given; }

  TREADLE_HOST_DEVICE bool shows(int sequence, int head, int query, int key) const {
    return blocks.shows(blocks.index(sequence, head, query / queries, key / keys));
  }

  // The rectangle is not empty, and lies inside the sequence.
  TREADLE_HOST_DEVICE Coverage coverage(int sequence, int head, int query_begin, int query_end,
                                        int key_begin, int key_end) const {
    bool shown = false;
    bool hidden = false;
    for (int row = query_begin / queries; row * queries < query_end; ++row) {
      for (int column = key_begin / keys; column * keys < key_end; ++column) {
        const bool shows_block = blocks.shows(blocks.index(sequence, head, row, column));
        shown |= shows_block;
        hidden |= !shows_block;
        if (shown && hidden) return Coverage::some;
      }
    }
    return shown ? Coverage::all : Coverage::none;
  }
};

// A score is softcap * tanh(scale * q . k / softcap) - slope * |diagonal + query - key| + bias.
// The masks hide it, as does a bias of -inf, whatever q . k is. Dropout acts on the weights after
// they have been summed.
struct ScoreOptions {
  float softcap = 0;  // 0 for none; else it and its inverse are positive and normal
  ScoreView slopes;   // [sequence, head]
  ScoreView bias;
  ScoreView mask;
  BlockMask block_mask;
  Dropout dropout;

  // The longest sequence that the bias and both masks cover, which only a packed or paged one
  // can exceed.
  int most_queries = max_count;
  int most_keys = max_count;

  TREADLE_HOST_DEVICE constexpr bool any() const {
    return softcap != 0 || slopes || bias || mask || block_mask || dropout;
  }

  TREADLE_HOST_DEVICE float slope(int sequence, int head) const {
    return slopes ? slopes.value(slopes.index(sequence, head)) : 0;
  }

  // The whole definition for one score inside the sequence, for kernels that take them one by one.
  // `scaled` is scale * q . k, and `diagonal` is that of query 0.
  TREADLE_HOST_DEVICE float apply(float scaled, int sequence, int head, int query, int key,
                                  int diagonal) const {
    if (mask && !mask.shows(mask.index(sequence, head, query, key))) return -INFINITY;
    if (block_mask && !block_mask.shows(sequence, head, query, key)) return -INFINITY;
    float score = softcap != 0 ? softcap * tanhf(scaled / softcap) : scaled;
    score -= slope(sequence, head) * fabsf(static_cast<float>(diagonal + query - key));
    if (!bias) return score;
    const float added = bias.value(bias.index(sequence, head, query, key));
    return added == -INFINITY ? added : score + added;
  }
};

// What ends a row, from its largest score, its sum of exp(score - maximum), and its sink or -inf.
struct RowTotal {
  float factor = 0;  // for its weighted sum of values
  float lse;

  TREADLE_HOST_DEVICE RowTotal(float maximum, float sum, float sink) : lse(sink) {
    if (sum == 0) return;
    if (sink == -INFINITY) {
      factor = 1 / sum;
      lse = maximum + logf(sum);
      return;
    }
    const float top = maximum < sink ? sink : maximum;
    const float shrink = maximum < sink ? expf(maximum - sink) : 1;
    const float total = sum * shrink + expf(sink - top);
    factor = shrink / total;
    lse = top + logf(total);
  }
};

}  // namespace treadle::attention
