// What the sm80 kernels accept, and the order of their blocks, decided on the host.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "core/device.h"

namespace treadle::attention::sm80 {

// README.md gives the reasons for each kernel's values.
struct Shape {
  int head_dim = 0;          // the largest that it serves
  int value_dim = head_dim;  // of a block's slab of the output
  int warps = 4;
  int strips = 1;  // of 16 queries, for each warp
  int key_rows = 64;
  int stages = 1;
  int blocks_per_sm = 2;
  bool queries_in_registers = false;
  bool general = false;  // takes any layout, scale and option

  static constexpr int turing_shared_bytes = 64 << 10;
  static constexpr int ampere_shared_bytes = 99 << 10;  // on the cards that have least

  TREADLE_HOST_DEVICE constexpr int threads() const { return 32 * warps; }
  TREADLE_HOST_DEVICE constexpr int warp_rows() const { return 16 * strips; }
  TREADLE_HOST_DEVICE constexpr int query_rows() const { return warps * warp_rows(); }

  TREADLE_HOST_DEVICE constexpr int shared_bytes() const {
    return 2 * (query_rows() * head_dim + stages * key_rows * (head_dim + value_dim));
  }

  // Whether the kernel exists in code built for `version`, which is 75 for Turing.
  TREADLE_HOST_DEVICE constexpr bool is_built_for(int version, DType dtype) const {
    return version >= 80 ||
           (dtype == DType::float16 && head_dim <= 128 && shared_bytes() <= turing_shared_bytes);
  }
};

// Which tile a block computes.
struct Job {
  unsigned slot;
  unsigned head;
  unsigned slab;
};

// Slots go from the last to the first, which under a causal mask is from the longest to the
// shortest. Heads follow one another, so that blocks that run together share keys in the L2. Only
// the last few are interleaved, so that the work ends with short tiles alone.
class Jobs {
 public:
  // `resident` is how many blocks run at once.
  Jobs(const Problem& problem, int64_t slots, int slabs, int resident);

  unsigned count() const { return slots_ * slabs_ * (in_turn_ + interleaved_); }

  TREADLE_HOST_DEVICE constexpr Job operator[](unsigned index) const {
    const unsigned slab = index % slabs_;
    const unsigned tile = index / slabs_;
    if (tile < in_turn_ * slots_) return {slots_ - 1 - tile % slots_, tile / slots_, slab};
    const unsigned place = tile - in_turn_ * slots_;
    return {slots_ - 1 - place / interleaved_, in_turn_ + place % interleaved_, slab};
  }

 private:
  unsigned slots_;
  unsigned slabs_;
  unsigned interleaved_;  // heads
  unsigned in_turn_;
};

// Whether a `cuda::TileReader` can copy a 16-bit tensor chunk by chunk.
bool is_in_chunks(const View& view, int channels);

// Which tensors have rows that are made of aligned 16-byte chunks of the inputs' dtype.
struct InChunks {
  explicit InChunks(const Problem& problem);

  bool q, k, v, out;
};

// Why the kernel of this shape cannot serve the problem, or null if it can.
const char* refuse(const Problem& problem, const Device& device, const Shape& shape);

}  // namespace treadle::attention::sm80
