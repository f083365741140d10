// A division of work that the host can make, for a small batch whose lengths it knows. Each block
// gets one part of one KV head's keys, and finds it with two divisions.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/decode/division.h"

namespace treadle::attention::decode {

class EvenCuts {
 public:
  constexpr EvenCuts() = default;

  // Empty if it does not apply, or would leave many of the crew's blocks idle.
  explicit constexpr EvenCuts(const Division& division) {
    const Problem& problem = division.problem();
    const Crew& crew = division.crew();
    const int heads = problem.batch * problem.kv_heads;
    if (problem.has_lengths() || division.has_fixed_cuts()) return;
    if (heads == 0 || heads > crew.blocks()) return;
    const Sequence sequence = problem.sequence(0);
    const Division::Extent extent = division.extent(sequence);
    if (extent.row_tiles != 1) return;

    const int part_steps = ceil_div(extent.steps, crew.blocks() / heads);
    const int64_t least_steps = ceil_div(int64_t{extent.steps} * heads, crew.blocks());
    if (part_steps > least_steps + least_steps / 8 + crew.setup_steps) return;

    whole_ = division.segment(sequence, extent, 0, 0, 0, 0, extent.steps);
    kv_heads_ = problem.kv_heads;
    heads_ = heads;
    parts_ = ceil_div(extent.steps, part_steps);
    part_keys_ = part_steps * crew.key_rows;
  }

  TREADLE_HOST_DEVICE explicit constexpr operator bool() const { return parts_ != 0; }

  constexpr int blocks() const { return parts_ * static_cast<int>(heads_); }
  constexpr int seams() const { return parts_ > 1 ? static_cast<int>(heads_) : 0; }

  // Neighbouring blocks take the same keys of neighbouring heads.
  TREADLE_HOST_DEVICE constexpr Segment segment(unsigned block) const {
    const auto part = static_cast<int>(block / heads_);
    const Seam own = seam(block % heads_);
    Segment segment = whole_;
    segment.rows = own.rows;
    segment.key_begin += part * part_keys_;
    segment.key_end = segment.key_begin + std::min(whole_.key_end - segment.key_begin, part_keys_);
    if (parts_ > 1) segment.part = own.first + int64_t{part} * own.rows.count;
    return segment;
  }

  TREADLE_HOST_DEVICE constexpr Seam seam(unsigned head) const {
    GroupRows rows = whole_.rows;
    rows.batch = static_cast<int>(head / kv_heads_);
    rows.kv_head = static_cast<int>(head % kv_heads_);
    return {rows, parts_, int64_t{head} * parts_ * rows.count};
  }

 private:
  Segment whole_;  // all keys of the first head
  unsigned kv_heads_ = 0;
  unsigned heads_ = 0;  // of the whole batch
  int parts_ = 0;
  int part_keys_ = 0;
};

}  // namespace treadle::attention::decode
