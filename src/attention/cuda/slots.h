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
template <int tile_rows, RowLayout Problem::*axis>
class SlotNumbers {
 public:
  TREADLE_HOST_DEVICE explicit constexpr SlotNumbers(const Problem& problem) : problem_(problem) {}

  TREADLE_HOST_DEVICE constexpr int64_t count() const {
    if (problem_.packed) return layout().rows / tile_rows + spans();
    return int64_t{problem_.batch} * ceil_div(layout().rows, tile_rows);
  }

 protected:
  // Gives `tile_of(sequence, its span, the tile's number in that)`. The span may be too short for
  // that tile. Those before and after a packed batch's sequences count as -1 and `batch`.
  template <class TileOf>
  TREADLE_HOST_DEVICE constexpr auto find(int64_t slot, const TileOf& tile_of) const {
    if (problem_.packed) return find_packed(static_cast<int>(slot), tile_of);
    const int tiles = ceil_div(layout().rows, tile_rows);
    return tile_of(static_cast<int>(slot / tiles), Rows{0, layout().rows},
                   static_cast<int>(slot % tiles));
  }

  const Problem& problem_;  // NOLINT(*-avoid-const-or-ref-data-members)

 private:
  TREADLE_HOST_DEVICE constexpr const RowLayout& layout() const { return problem_.*axis; }

  TREADLE_HOST_DEVICE constexpr int spans() const { return problem_.batch + 2; }

  TREADLE_HOST_DEVICE constexpr int first_row(int span) const {
    const int rows = layout().rows;
    if (span == 0) return 0;
    if (span == spans()) return rows;
    return std::min(std::max(layout().offset(span - 1), 0), rows);
  }

  TREADLE_HOST_DEVICE constexpr int first_slot(int span) const {
    return span + first_row(span) / tile_rows;
  }

  template <class TileOf>
  TREADLE_HOST_DEVICE constexpr auto find_packed(int slot, const TileOf& tile_of) const {
    int span = 0;
    for (int later = spans(); later - span > 1;) {
      const int middle = (span + later) / 2;
      if (first_slot(middle) <= slot) {
        span = middle;
      } else {
        later = middle;
      }
    }
    const Rows rows{first_row(span), first_row(span + 1) - first_row(span)};
    return tile_of(span - 1, rows, slot - first_slot(span));
  }
};

template <int tile_rows>
class Slots : public SlotNumbers<tile_rows, &Problem::queries> {
  using Numbers = SlotNumbers<tile_rows, &Problem::queries>;
  using Numbers::problem_;

 public:
  using Numbers::Numbers;

  TREADLE_HOST_DEVICE constexpr QueryTile operator[](int64_t slot) const {
    return Numbers::find(
        slot, [this](int index, Rows span, int number) { return tile_of(index, span, number); });
  }

 private:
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
};

}  // namespace treadle::attention
