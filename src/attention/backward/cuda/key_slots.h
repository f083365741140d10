// Numbers the tiles of keys, as attention/cuda/slots.h does those of queries.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/cuda/slots.h"

namespace treadle::attention::backward {

// Neighbouring keys of one sequence, and the queries that see them.
struct KeyTile {
  int batch = 0;      // the sequence, which also indexes the tensors' batch axis
  Rows keys;          // perhaps none
  int live = 0;       // how many of `keys` belong to the sequence; the others are padding
  int first_key = 0;  // the place of the first of `keys` in the sequence
  Rows queries;       // all of the sequence's
  Band band{};        // the sequence's
  int diagonal = 0;

  // Counting from the sequence's first, the tile's keys that the band shows to some query, and the
  // queries to which it shows one of them. Both are empty or neither. Other rows may hold NaN.
  int key_begin = 0;
  int key_end = 0;
  int query_begin = 0;
  int query_end = 0;

  TREADLE_HOST_DEVICE constexpr bool is_seen() const { return query_begin < query_end; }
};

// Every row of k lies in one slot, also those of no sequence. A sequence's tiles have neighbouring
// slots, in their order.
template <int tile_rows>
class KeySlots : public SlotNumbers<tile_rows, &attention::Problem::keys> {
  using Numbers = SlotNumbers<tile_rows, &attention::Problem::keys>;
  using Numbers::problem_;

 public:
  using Numbers::Numbers;

  TREADLE_HOST_DEVICE constexpr KeyTile operator[](int64_t slot) const {
    return Numbers::find(
        slot, [this](int index, Rows span, int number) { return tile_of(index, span, number); });
  }

 private:
  TREADLE_HOST_DEVICE constexpr KeyTile tile_of(int index, Rows span, int number) const {
    KeyTile tile;
    if (span.count <= 0 || number >= ceil_div(span.count, tile_rows)) return tile;
    const int before = number * tile_rows;
    tile.keys = {span.first + before, std::min(span.count - before, tile_rows)};
    if (index < 0 || index >= problem_.batch) return tile;

    const Sequence sequence = problem_.sequence(index);
    const Band& band = sequence.band;
    tile.batch = index;
    tile.live = std::min(std::max(sequence.keys.count - before, 0), tile.keys.count);
    tile.first_key = before;
    tile.queries = sequence.queries;
    tile.band = band;
    tile.diagonal = sequence.diagonal;

    const int key_begin = std::max(before, band.key_begin(0));
    const int key_end = std::min(before + tile_rows, band.key_end(tile.queries.count - 1));
    const int query_begin = std::max(key_begin - band.reach + 1, 0);
    const int query_end = std::min(key_end - band.lag, tile.queries.count);
    if (key_begin >= key_end || query_begin >= query_end) return tile;
    tile.key_begin = key_begin;
    tile.key_end = key_end;
    tile.query_begin = query_begin;
    tile.query_end = query_end;
    return tile;
  }
};

}  // namespace treadle::attention::backward
