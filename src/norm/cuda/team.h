// How a GPU's threads are shared among rows.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/integer.h"
#include "norm/problem.h"

namespace treadle::norm {

// The threads that work on one row: a power of two within a warp, of which a block holds several,
// or else all the warps of a block. It follows from the row's length alone, so the order of a sum,
// and with it a row's bits, do not depend on the other rows.
class Team {
 public:
  static constexpr uint32_t warp = 32;
  static constexpr uint32_t most_threads = 512;
  static constexpr uint32_t shared_block = 128;  // threads in a block that holds several teams

  Team() = default;

  // The smallest that has `wanted` threads, or the largest that there is.
  explicit Team(int64_t wanted) {
    const auto threads = static_cast<uint32_t>(std::min<int64_t>(wanted, most_threads));
    size_ = threads <= warp ? std::bit_ceil(threads) : round_up(threads, warp);
    member_bits_ = static_cast<uint32_t>(std::bit_width(size_ - 1));
    rows_per_block_ = size_ <= warp ? shared_block / size_ : 1;
  }

  uint32_t rows_per_block() const { return rows_per_block_; }
  uint32_t block_threads() const { return size_ * rows_per_block_; }
  uint32_t blocks(uint32_t rows) const { return ceil_div(rows, rows_per_block_); }

  TREADLE_HOST_DEVICE uint32_t size() const { return size_; }
  TREADLE_HOST_DEVICE uint32_t member(uint32_t thread) const {
    return thread & ((1U << member_bits_) - 1);
  }
  TREADLE_HOST_DEVICE uint32_t row(uint32_t block, uint32_t thread) const {
    return block * rows_per_block_ + (thread >> member_bits_);
  }

 private:
  uint32_t size_ = 0;
  uint32_t member_bits_ = 0;
  uint32_t rows_per_block_ = 0;
};

// The same loops with one element for each row.
template <size_t operands>
Loops<operands> row_starts(const Loops<operands>& loops) {
  Loops<operands> starts{.depth = std::max(loops.depth - 1, 1), .loop = {{{.size = 1}}}};
  std::copy(loops.loop.begin() + 1, loops.loop.begin() + loops.depth, starts.loop.begin());
  return starts;
}

}  // namespace treadle::norm
