// Cuts a problem into tiles of queries, and numbers them in the order in which blocks take them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/problem.h"

namespace treadle::attention::sm90 {

// The queries of one consumer, which are the rows of one wgmma.
inline constexpr int consumer_rows = 64;

// Neighbouring queries of one head, and the keys of their sequence.
struct alignas(16) Tile {
  int batch = 0;  // along the tensors' batch axis
  int head = 0;
  Rows queries;  // none marks the end of the work
  Rows keys;
  int reach = 0;  // of the band, for the first of `queries`
  int kv_head = 0;

  TREADLE_HOST_DEVICE constexpr bool exists() const { return queries.count > 0; }

  // The band of the queries from the tile's `row` on.
  TREADLE_HOST_DEVICE constexpr Band band(int row = 0) const { return {keys.count, reach + row}; }

  // How many tiles of keys the queries before the tile's `end_row` need. Queries that see no key
  // still take one, all hidden, and so need no path of their own.
  TREADLE_HOST_DEVICE constexpr int steps(int end_row, unsigned key_rows) const {
    const auto visible = static_cast<unsigned>(band().key_end(end_row - 1));
    return static_cast<int>(ceil_div(std::max(visible, 1U), key_rows));
  }
};

// A packed batch has a slot for every tile that one head needs, and a table of each slot's
// sequence. A sequence's slots are neighbours.
struct alignas(16) Slot {
  Rows queries;
  Rows keys;
  int first_slot = 0;
};

// The rows of a packed batch as batch + 2 sequences: its own, then the rows before the first offset
// and those after the last, which have no keys.
TREADLE_HOST_DEVICE constexpr Slot packed_sequence(const Problem& problem, int index) {
  const RowLayout queries = problem.queries;
  if (index < problem.batch) return {queries.of(index), problem.keys.of(index), 0};
  const auto edge = [&](int at) { return std::min(std::max(queries.offset(at), 0), queries.rows); };
  const int first = index == problem.batch ? 0 : edge(problem.batch);
  const int end = index == problem.batch ? edge(0) : queries.rows;
  return {{first, end - first}, {}, 0};
}

// Within a head, tiles go from the last queries to the first, which under a causal mask is from the
// longest to the shortest. Heads follow one another, so that blocks that run together share keys in
// the L2. Only the last few heads are interleaved, so that the work ends with short tiles alone and
// all blocks finish together.
class Schedule {
 public:
  // `blocks` is how many run at once.
  constexpr Schedule(const Problem& problem, int tile_rows, int blocks)
      : problem_(problem), tile_rows_(tile_rows), closing_tiles_(closing_rounds * blocks) {}

  // No fewer than a packed batch with valid offsets has; exact for a dense one.
  static constexpr int64_t most_slots(const Problem& problem, int tile_rows) {
    if (problem.packed) return int64_t{problem.queries.rows} / tile_rows + problem.batch + 2;
    return int64_t{problem.batch} * ceil_div(problem.queries.rows, tile_rows);
  }

  TREADLE_HOST_DEVICE constexpr const Problem& problem() const { return problem_; }

  TREADLE_HOST_DEVICE constexpr unsigned tiles_of(Rows queries) const {
    return ceil_div(static_cast<unsigned>(queries.count), tile_rows_);
  }

  // A dense batch counts as one sequence with the heads of all.
  TREADLE_HOST_DEVICE constexpr Tile dense_tile(unsigned index) const {
    return tile({{0, problem_.queries.rows}, {0, problem_.keys.rows}},
                problem_.batch * problem_.heads, index);
  }

  TREADLE_HOST_DEVICE constexpr Tile packed_tile(unsigned index, const Slot* slots) const {
    const Slot sequence = slots[index / problem_.heads];
    return tile(sequence, problem_.heads, index - sequence.first_slot * problem_.heads);
  }

 private:
  // Tiles average half of the longest, so two rounds of them outlast one that began just before.
  static constexpr int closing_rounds = 2;

  TREADLE_HOST_DEVICE constexpr Tile tile(const Slot& sequence, unsigned heads,
                                          unsigned index) const {
    const unsigned tiles = tiles_of(sequence.queries);
    const unsigned interleaved = std::min(heads, ceil_div(closing_tiles_, tiles));
    const unsigned in_turn = heads - interleaved;
    const bool is_closing = index >= in_turn * tiles;
    const unsigned place = is_closing ? index - in_turn * tiles : index;
    const unsigned period = is_closing ? interleaved : tiles;
    const unsigned head = is_closing ? in_turn + place % period : place / period;
    const unsigned from_end = is_closing ? place / period : place % period;

    // Tiles are counted off from the end in whole consumers, so that the one with idle consumers is
    // the first, which has the fewest keys.
    const int count = sequence.queries.count;
    const int stop = round_up(count, consumer_rows) - static_cast<int>(from_end * tile_rows_);
    const int first = std::max(stop - static_cast<int>(tile_rows_), 0);
    const int end = std::min(stop, count);
    const Band band = Band::of(problem_.masking, sequence.queries.count, sequence.keys.count);
    Tile tile;
    tile.batch = static_cast<int>(head / problem_.heads);
    tile.head = static_cast<int>(head % problem_.heads);
    tile.kv_head = static_cast<int>(tile.head / group_size_);
    tile.queries = {sequence.queries.first + first, end - first};
    tile.keys = sequence.keys;
    tile.reach = band.reach + first;
    return tile;
  }

  Problem problem_;
  unsigned tile_rows_;
  unsigned closing_tiles_;
  unsigned group_size_ = problem_.group_size();
};

}  // namespace treadle::attention::sm90
