// Cuts a problem into tiles of keys, numbers them in the order in which blocks take them, and cuts
// each into steps.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/backward/cuda/key_slots.h"
#include "attention/backward/problem.h"

namespace treadle::attention::backward::sm90 {

inline constexpr int key_rows = 128;

// With dropout a tile begins at a multiple of this, so that a warp's keys lie in one of its spans.
inline constexpr int dropout_keys = 16;

// A tile's keys against some queries of one head.
struct Step {
  int query;   // the first, in its sequence
  int member;  // the head, among the tile's
  int left;    // steps of the tile, with this one
};

// Neighbouring keys of one head that queries see.
struct alignas(16) Tile {
  int batch = 0;  // the sequence's number
  int kv_head = 0;
  int first_head = 0;
  int steps = 0;  // none marks the end of the work
  Rows keys;
  Rows queries;   // all of the sequence's
  int reach = 0;  // of `band`
  int lag = 0;
  int first_query = 0;  // of the first step
  int stride = 0;       // from a step's queries to the next ones, up or down

  // A sequence's tiles add to the same sums of dq. In a relay, each waits for the one before it.
  unsigned number = 0;    // among them
  int opens_from = 0;     // no earlier tile has a step from this query on,
  int closes_before = 0;  // and no later one before this

  int first_key = 0;  // in the sequence
  int diagonal = 0;   // the sequence's

  // The band with queries and keys exchanged: which queries see each key from the tile's `row` on.
  TREADLE_HOST_DEVICE constexpr Band band(int row = 0) const {
    return Band{queries.count, reach, lag, 0}.from(row);
  }

  TREADLE_HOST_DEVICE constexpr Step first_step() const { return {first_query, 0, steps}; }

  // Heads are the inner loop, so that a short tile never catches up with a long one before it.
  TREADLE_HOST_DEVICE static constexpr Step after(Step step, int stride, int heads) {
    const bool moves_on = step.member + 1 == heads;
    return {step.query + (moves_on ? stride : 0), moves_on ? 0 : step.member + 1, step.left - 1};
  }

  TREADLE_HOST_DEVICE constexpr bool opens(Step step) const { return step.query >= opens_from; }
  TREADLE_HOST_DEVICE constexpr bool closes(Step step) const { return step.query < closes_before; }
};

// How a call is laid out on the GPU. plan.cpp chooses it.
//
// A lane is the tiles that share their queries: those of one sequence (of all, in a packed batch)
// and one run of `heads` heads. Lanes are taken in rounds, and a round's tiles in the order of
// their keys. So a tile always comes after those that it waits for.
struct Plan {
  int query_rows = 0;  // of a step
  int heads = 0;       // of a tile: a KV head's group, or an equal part of it
  unsigned lanes = 0;
  unsigned slots = 0;        // tiles of a lane
  unsigned round_lanes = 0;  // in each round before the last, of which the latest may have fewer
  unsigned last_lanes = 0;
  unsigned upward_from = ~0U;  // this round, and every other after it, begin at the first query
  bool relays = false;         // whether the sums of dq are added in order

  TREADLE_HOST_DEVICE constexpr unsigned tiles() const { return lanes * slots; }

  TREADLE_HOST_DEVICE constexpr unsigned last_round() const {
    return ceil_div(lanes - last_lanes, round_lanes);
  }
};

// Which tile has an index.
struct Place {
  unsigned slot;  // of `KeySlots`
  int first_head;
  bool upward;

  TREADLE_HOST_DEVICE constexpr Place(const attention::Problem& problem, const Plan& plan,
                                      unsigned index) {
    const unsigned early = plan.lanes - plan.last_lanes;
    const bool is_last = index >= early * plan.slots;
    const unsigned round = is_last ? plan.last_round() : index / (plan.round_lanes * plan.slots);
    const unsigned first = is_last ? early : round * plan.round_lanes;
    const unsigned width = is_last ? plan.last_lanes : std::min(plan.round_lanes, early - first);
    const unsigned within = index - first * plan.slots;
    const unsigned lane = first + within % width;
    const unsigned runs = problem.heads / plan.heads;

    slot = lane / runs * plan.slots + within / width;
    first_head = static_cast<int>(lane % runs) * plan.heads;
    upward = round >= plan.upward_from && (round - plan.upward_from) % 2 == 0;
  }
};

// The sequence in which a tile has steps, or -1.
TREADLE_HOST_DEVICE constexpr int working_sequence(const KeyTile& keys) {
  return keys.is_seen() ? keys.batch : -1;
}

// For keys that are seen. `before` is the `working_sequence` of the slot before, which is looked up
// because bad offsets can hide a tile, and none must wait for that.
TREADLE_HOST_DEVICE constexpr Tile tile_of(const attention::Problem& problem, const Plan& plan,
                                           const Place& place, const KeyTile& keys, int before) {
  const Band& band = keys.band;
  const int rows = plan.query_rows;
  const int queries = keys.queries.count;
  const int begin = keys.query_begin & -rows;
  const int last = (keys.query_end - 1) & -rows;
  const bool has_earlier = before == keys.batch && keys.first_key > 0;
  const bool has_later = keys.key_end < band.key_end(queries - 1);
  const int first_key = keys.key_begin & -(problem.scores.dropout ? dropout_keys : 1);

  Tile tile;
  tile.batch = keys.batch;
  tile.kv_head = place.first_head / problem.group_size();
  tile.first_head = place.first_head;
  tile.steps = ((last - begin) / rows + 1) * plan.heads;
  tile.keys = {keys.keys.first + first_key - keys.first_key, keys.key_end - first_key};
  tile.queries = keys.queries;
  tile.reach = std::min(first_key - band.lag + 1, queries);
  tile.lag = first_key - band.reach + 1;
  tile.first_query = place.upward ? begin : last;
  tile.stride = place.upward ? rows : -rows;
  tile.number = keys.first_key / key_rows;
  tile.opens_from = has_earlier ? std::min(first_key - band.lag, queries) : 0;
  tile.closes_before = has_later ? std::max(keys.key_end - band.reach + 1, 0) & -rows : queries;
  tile.first_key = first_key;
  tile.diagonal = keys.diagonal;
  return tile;
}

}  // namespace treadle::attention::backward::sm90
