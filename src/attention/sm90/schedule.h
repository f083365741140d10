// Cuts a problem into tiles of queries, and numbers them in the order in which blocks take them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/problem.h"

namespace treadle::attention::sm90 {

// The queries of one consumer, which are the rows of one wgmma.
inline constexpr int consumer_rows = 64;

// Neighbouring queries of one head, and their sequence's keys from about the first that they see.
struct alignas(16) Tile {
  int batch = 0;  // the sequence's number
  int head = 0;
  Rows queries;
  Rows keys;
  int reach = 0;  // of the band, between the first of `queries` and the first of `keys`
  int lag = 0;
  int kv_head = 0;
  int steps = 0;  // tiles of keys that the producer sends; none marks the end of the work
  float sink = -INFINITY;

  // Where `queries` and `keys` begin in their sequence, and what ALiBi needs.
  int first_query = 0;
  int first_key = 0;
  int diagonal = 0;
  float slope = 0;

  // The band of the queries from the tile's `row` on.
  TREADLE_HOST_DEVICE constexpr Band band(int row = 0) const {
    return Band{keys.count, reach, lag, 0}.from(row);
  }

  // How many tiles of keys the queries before the tile's `end_row` span. Queries that see no key
  // still take one, all hidden, and so need no path of their own.
  TREADLE_HOST_DEVICE constexpr int steps_before(int end_row, unsigned key_rows) const {
    const auto visible = static_cast<unsigned>(band().key_end(end_row - 1));
    return static_cast<int>(ceil_div(std::max(visible, 1U), key_rows));
  }
};

// A sequence, or rows of the output that belong to none.
//
// Where lengths lie in device memory, the batch has a slot for every tile that one head needs, and
// a table of each slot's span. A span's slots are neighbours.
struct alignas(16) Span {
  Rows queries;
  Rows keys;
  Band band;
  int diagonal = 0;
  int batch = 0;
  bool is_sequence = false;
  int first_slot = 0;

  TREADLE_HOST_DEVICE static constexpr Span of(const Sequence& sequence, int batch) {
    return {sequence.queries, sequence.keys, sequence.band, sequence.diagonal, batch, true, 0};
  }

  TREADLE_HOST_DEVICE static constexpr Span empty(int first, int end, int batch) {
    Span span;
    span.queries = {first, end - first};
    span.batch = batch;
    return span;
  }
};

// Entry i of a batch with slots: sequence i and the padding after it. A packed batch has two more
// entries, for the rows before the first offset and those after the last.
struct Entry {
  TREADLE_HOST_DEVICE static constexpr int count(const Problem& problem) {
    return problem.batch + (problem.packed ? 2 : 0);
  }

  TREADLE_HOST_DEVICE constexpr Entry(const Problem& problem, int index) {
    if (index < problem.batch) {
      const Sequence own = problem.sequence(index);
      const int end = own.queries.first + own.queries.count;
      sequence = Span::of(own, index);
      padding = Span::empty(end, end + own.padding, index);
      fault = own.fault;
    } else if (index < count(problem)) {
      const Rows rows = problem.unclaimed_rows(index == problem.batch);
      padding = Span::empty(rows.first, rows.first + rows.count, 0);
    }
  }

  Span sequence;
  Span padding;
  Fault fault = Fault::none;
};

// Within a head, tiles go from the last queries to the first, which under a causal mask is from the
// longest to the shortest. Heads follow one another, so that blocks that run together share keys in
// the L2. Only the last few heads are interleaved, so that the work ends with short tiles alone and
// all blocks finish together.
class Schedule {
 public:
  // `blocks` is how many run at once. With slots, sequences of up to `left_out` queries get no
  // tiles.
  constexpr Schedule(const Problem& problem, int tile_rows, int key_rows, int blocks,
                     int left_out = 0)
      : problem_(problem),
        has_slots_(problem.has_lengths()),
        tile_rows_(tile_rows),
        key_alignment_(key_alignment(problem, key_rows)),
        closing_tiles_(closing_rounds * blocks),
        group_size_(problem.group_size()),
        left_out_(has_slots_ ? left_out : 0) {
    if (!has_slots_) dense_ = Span::of(problem.sequence(0), 0);
  }

  // The tiles of one head: exact without slots, and otherwise enough for valid offsets.
  static constexpr int64_t most_tiles(const Problem& problem, int tile_rows) {
    const int64_t splits = problem.q_lengths ? problem.batch : 0;
    if (problem.packed) return problem.queries.rows / tile_rows + Entry::count(problem) + splits;
    return int64_t{problem.batch} * ceil_div(problem.queries.rows, tile_rows) + splits;
  }

  TREADLE_HOST_DEVICE constexpr const Problem& problem() const { return problem_; }
  TREADLE_HOST_DEVICE constexpr bool has_slots() const { return has_slots_; }

  TREADLE_HOST_DEVICE constexpr unsigned tiles_of(const Span& span) const {
    if (span.is_sequence && span.queries.count <= left_out_) return 0;
    return all_tiles_of(span);
  }

  // All but its `steps` and `slope`. Without slots, the batch counts as one span with the heads of
  // all.
  TREADLE_HOST_DEVICE Tile tile(unsigned index, const Span* slots) const {
    const Span span = has_slots_ ? Span(slots[index / problem_.heads]) : dense_;
    const unsigned heads = problem_.heads * (has_slots_ ? 1 : problem_.batch);
    const Place place = place_of(index - span.first_slot * heads, heads, all_tiles_of(span));

    // Tiles are counted off from the end in whole consumers, so that the one with idle consumers is
    // the first, which has the fewest keys.
    const int count = span.queries.count;
    const int stop = round_up(count, consumer_rows) - static_cast<int>(place.from_end * tile_rows_);
    const int first = std::max(stop - static_cast<int>(tile_rows_), 0);
    const int first_key = std::max(span.band.key_begin(first) & -key_alignment_, span.band.start);

    Tile tile;
    tile.batch = span.batch + static_cast<int>(place.head / problem_.heads);
    tile.head = static_cast<int>(place.head % problem_.heads);
    tile.kv_head = static_cast<int>(tile.head / group_size_);
    tile.queries = {span.queries.first + first, std::min(stop, count) - first};
    tile.keys = {span.keys.first + first_key, span.keys.count - first_key};
    tile.reach = span.band.reach + first - first_key;
    tile.lag = span.band.lag + first - first_key;
    tile.sink = span.is_sequence ? problem_.sink(tile.batch, tile.head) : -INFINITY;
    tile.first_query = first;
    tile.first_key = first_key;
    tile.diagonal = span.diagonal;
    return tile;
  }

 private:
  // Tiles average half of the longest, so two rounds of them outlast one that began just before.
  static constexpr int closing_rounds = 2;

  // A power of two, at which tiles of keys match blocks, pages, dropout's spans and wide loads.
  // Otherwise they start exactly at the window, so that every query finds a maximum in its first.
  static constexpr int key_alignment(const Problem& problem, int key_rows) {
    const ScoreOptions& options = problem.scores;
    if (options.block_mask || problem.page_table || problem.batch_invariant) return key_rows;
    return options.dropout || options.bias || options.mask ? Dropout::span : 1;
  }

  struct Place {
    unsigned head;
    unsigned from_end;
  };

  TREADLE_HOST_DEVICE constexpr unsigned all_tiles_of(const Span& span) const {
    return ceil_div(static_cast<unsigned>(span.queries.count), tile_rows_);
  }

  TREADLE_HOST_DEVICE constexpr Place place_of(unsigned index, unsigned heads,
                                               unsigned tiles) const {
    const unsigned interleaved = std::min(heads, ceil_div(closing_tiles_, tiles));
    const unsigned in_turn = heads - interleaved;
    if (index < in_turn * tiles) return {index / tiles, index % tiles};
    const unsigned closing = index - in_turn * tiles;
    return {in_turn + closing % interleaved, closing / interleaved};
  }

  Problem problem_;
  Span dense_;
  bool has_slots_;
  unsigned tile_rows_;
  int key_alignment_;
  unsigned closing_tiles_;
  unsigned group_size_;
  int left_out_;
};

}  // namespace treadle::attention::sm90
