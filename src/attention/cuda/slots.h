// Numbers the tiles of queries, so that a block finds its own without a table or a longest length.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/problem.h"

namespace treadle::attention {

// Neighbouring queries of one sequence, and that sequence's keys.
struct QueryTile {
  int batch = 0;  // the sequence, which also indexes the tensors' batch axis
  Rows queries;   // perhaps none
  Rows keys;
  Band band{};          // counts from the first of `queries` and of `keys`
  int live = 0;         // how many of `queries` belong to the sequence; the others are padding
  int first_query = 0;  // the place of the first of `queries` in the sequence
  int diagonal = 0;     // the sequence's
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
                   static_cast<int>(slot % tiles));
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
    return tile_of(span - 1, queries, slot - first_slot(span));
  }

  // The spans before and after a packed batch's sequences have the indices -1 and batch.
  TREADLE_HOST_DEVICE constexpr QueryTile tile_of(int index, Rows span, int number) const {
    QueryTile tile;
    if (span.count <= 0 || number >= ceil_div(span.count, tile_rows)) return tile;
    const int before = number * tile_rows;
    tile.queries = {span.first + before, std::min(span.count - before, tile_rows)};
    if (index < 0 || index >= problem_.batch) return tile;

    const Sequence sequence = problem_.sequence(index);
    tile.batch = index;
    tile.keys = sequence.keys;
    tile.band = sequence.band.from(before);
    tile.live = std::min(std::max(sequence.queries.count - before, 0), tile.queries.count);
    tile.first_query = before;
    tile.diagonal = sequence.diagonal;
    return tile;
  }

  const Problem& problem_;  // NOLINT(*-avoid-const-or-ref-data-members)
};

}  // namespace treadle::attention
