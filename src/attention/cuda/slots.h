// Numbers the tiles of queries, so that a block finds its own without a table or a longest length.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/problem.h"

namespace treadle::attention {

// Neighbouring queries of one sequence, and that sequence's keys.
struct QueryTile {
  int batch = 0;  // along the tensors' batch axis
  Rows queries;   // perhaps none
  Rows keys;
  Band band{};  // counts from the first of `queries` and of `keys`
};

// A packed batch's rows are cut into spans: those before the first offset, each sequence, and those
// after the last. Span s starts at slot s + (its first row) / tile_rows, which leaves room for all
// of its tiles and wastes at most one slot. Offsets that decrease may hide other spans' tiles, but
// never give rows outside a tensor.
template <int tile_rows>
class Slots {
 public:
  TREADLE_HOST_DEVICE explicit constexpr Slots(const Problem& problem) : problem_(problem) {}

  TREADLE_HOST_DEVICE constexpr int64_t count() const {
    if (problem_.packed) return problem_.queries.rows / tile_rows + spans();
    return int64_t{problem_.batch} * ceil_div(problem_.queries.rows, tile_rows);
  }

  TREADLE_HOST_DEVICE constexpr QueryTile operator[](int64_t slot) const {
    if (problem_.packed) return packed_tile(static_cast<int>(slot));
    const int tiles = ceil_div(problem_.queries.rows, tile_rows);
    return tile_of(static_cast<int>(slot / tiles), {0, problem_.queries.rows},
                   {0, problem_.keys.rows}, static_cast<int>(slot % tiles));
  }

 private:
  TREADLE_HOST_DEVICE constexpr int spans() const { return problem_.batch + 2; }

  TREADLE_HOST_DEVICE constexpr int first_row(int span) const {
    const int rows = problem_.queries.rows;
    if (span == 0) return 0;
    if (span == spans()) return rows;
    return std::min(std::max(problem_.queries.offset(span - 1), 0), rows);
  }

  TREADLE_HOST_DEVICE constexpr int first_slot(int span) const {
    return span + first_row(span) / tile_rows;
  }

  TREADLE_HOST_DEVICE constexpr QueryTile packed_tile(int slot) const {
    int span = 0;
    for (int later = spans(); later - span > 1;) {
      const int middle = (span + later) / 2;
      if (first_slot(middle) <= slot) {
        span = middle;
      } else {
        later = middle;
      }
    }
    const Rows queries{first_row(span), first_row(span + 1) - first_row(span)};
    const bool is_sequence = span > 0 && span <= problem_.batch;
    const Rows keys = is_sequence ? problem_.keys.of(span - 1) : Rows{};
    return tile_of(0, queries, keys, slot - first_slot(span));
  }

  TREADLE_HOST_DEVICE constexpr QueryTile tile_of(int batch, Rows queries, Rows keys,
                                                  int tile) const {
    if (queries.count <= 0 || tile >= ceil_div(queries.count, tile_rows)) return {};
    const int before = tile * tile_rows;
    const Band band = Band::of(problem_.masking, queries.count, keys.count).from(before);
    return {
        batch, {queries.first + before, std::min(queries.count - before, tile_rows)}, keys, band};
  }

  const Problem& problem_;  // NOLINT(*-avoid-const-or-ref-data-members)
};

}  // namespace treadle::attention
