// What the sm80 backward kernels accept, and how their work is numbered.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/backward/cuda/key_slots.h"
#include "attention/backward/cuda/scratch.h"
#include "core/device.h"
#include "cuda/walk.h"

namespace treadle::attention::backward::sm80 {

// The part of a product that a warp computes at once. Both sides are powers of two from 16 on.
struct Patch {
  int rows;
  int columns;
};

// README.md gives the reasons for each kernel's values.
struct Shape {
  int head_dim = 0;  // the largest that it serves, of keys and of values
  int query_rows = 64;
  int key_rows = 64;
  int warps = 4;
  int blocks_per_sm = 2;
  Patch scores{32, 32};  // queries x keys; the warps take them in turns
  Patch dk{32, 64};      // keys x channels, one for each warp; dv has the same
  Patch dq{32, 32};      // channels x queries, one for each warp
  bool general = false;  // takes any layout, scale and option

  TREADLE_HOST_DEVICE constexpr int threads() const { return 32 * warps; }
};

// Which tile of keys a block owns.
struct Job {
  unsigned slot;
  unsigned kv_head;
};

// Slots go from the first to the last, which under a causal mask is from the longest to the
// shortest. Heads go in bundles, and those of a bundle take turns at each slot.
class Jobs {
 public:
  // `resident` is how many blocks run at once.
  Jobs(const Problem& problem, int64_t slots, int resident);

  unsigned count() const { return slots_ * heads_; }

  // A job that starts earlier has a lower index, and so has a sequence's earlier tile.
  TREADLE_HOST_DEVICE constexpr Job operator[](unsigned index) const {
    // The short bundle comes first, so that the last is full.
    const unsigned odd = heads_ % bundle_;
    if (index < odd * slots_) return {index / odd, index % odd};
    const unsigned turn = (index - odd * slots_) / bundle_;
    return {turn % slots_, odd + turn / slots_ * bundle_ + (index - odd * slots_) % bundle_};
  }

  // Another numbering, in which a head's slots are neighbours.
  TREADLE_HOST_DEVICE constexpr unsigned place(Job job) const {
    return job.kv_head * slots_ + job.slot;
  }

 private:
  unsigned slots_;
  unsigned heads_;
  unsigned bundle_;
};

// One tile of one head's queries.
struct Step {
  int query;   // its first, in the sequence
  int member;  // of the KV head's group
};

// The steps of a tile of keys. All tiles of a sequence number theirs alike: from its last queries
// to its first, with each head of the group in turn. Under a causal mask all then start at step 0.
struct Steps {
  int query_rows = 0;
  int last_query = 0;  // of step 0
  int begin = 0;
  int end = 0;
  int first_shared = 0;  // the sequence's earlier tiles of keys take none of the steps before it

  TREADLE_HOST_DEVICE static constexpr Steps of(const KeyTile& tile, int query_rows,
                                                int group_size) {
    if (!tile.is_seen()) return {};
    const int tiles = ceil_div(tile.queries.count, query_rows);
    const auto first_before = [&](int query_end) {
      return (tiles - ceil_div(query_end, query_rows)) * group_size;
    };
    const int end = (tiles - tile.query_begin / query_rows) * group_size;
    const bool is_first = tile.first_key <= tile.band.key_begin(0);
    return {query_rows, (tiles - 1) * query_rows, first_before(tile.query_end), end,
            is_first ? end
                     : first_before(std::min(tile.first_key - tile.band.lag, tile.queries.count))};
  }

  TREADLE_HOST_DEVICE Step at(int number, const cuda::Divisor& group_size) const {
    auto tiles_back = static_cast<uint32_t>(number);
    const auto member = static_cast<int>(group_size.divide(tiles_back));
    return {last_query - static_cast<int>(tiles_back) * query_rows, member};
  }
};

// Which tensors have rows that are made of aligned 16-byte chunks.
struct InChunks {
  explicit InChunks(const Problem& problem);

  bool q, k, v, d_out, dk, dv;
};

// Whether several scores add to one element of d_bias, in a call that must repeat bit for bit.
bool needs_ordered_d_bias(const Problem& problem);

// Why the kernel of this shape cannot serve the problem, or null if it can.
const char* refuse(const Problem& problem, const Device& device, const Shape& shape);

}  // namespace treadle::attention::backward::sm80
