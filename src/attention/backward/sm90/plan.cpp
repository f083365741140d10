#include "attention/backward/sm90/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/alignment.h"
#include "attention/options.h"
#include "attention/sm90/plan.h"

namespace treadle::attention::backward::sm90 {
namespace {

// Times are in steps, each of which is ten products of 64 x 64 x 128.
constexpr double tile_time = 1;     // what a tile costs besides its steps
constexpr double relay_time = 1.6;  // from a tile's piece of dq until the next tile may add its own
constexpr double launch_time = 2;   // of one more small kernel
constexpr double byte_time = 1.8e-7;  // of memory traffic in one

// Groups are cut into parts only up to this many tiles for each block, which bounds the workspace.
constexpr int most_parted_rounds = 4;

// What the host can tell of the tiles, for which all sequences count as equally long.
struct Estimate {
  Estimate(const attention::Problem& problem, int query_rows) {
    const int sequences = problem.packed ? problem.batch : 1;
    const int queries = ceil_div(problem.queries.rows, sequences);
    const int keys = ceil_div(problem.keys.rows, sequences);
    const Band band = Band::of(problem.masking, queries, keys);
    const auto steps_at = [&](int key) {
      const int end = std::min(key + key_rows - band.lag, queries);
      return ceil_div(std::max(end - std::max(key - band.reach + 1, 0), 1), query_rows);
    };
    const int first = steps_at(0);
    const int middle = steps_at(std::max(keys - key_rows, 0) / 2);
    const int last = steps_at(std::max(keys - key_rows, 0));
    const auto seen_by = [&](int query) { return band.key_end(query) - band.key_begin(query); };

    is_exact = !problem.has_lengths();
    tiles = int64_t{problem.batch} * ceil_div(keys, key_rows);
    longest = std::max({first, middle, last});
    mean = (first + 2.0 * middle + last) / 4;
    tapers = 2 * last <= first;
    relay_length = std::max(ceil_div(std::max(seen_by(0), seen_by(queries - 1)), key_rows), 1);
  }

  bool is_exact;
  int64_t tiles;  // of one KV head
  int longest;    // steps of a tile for each of its heads
  double mean;
  bool tapers;       // whether later tiles are much shorter, as under a causal mask
  int relay_length;  // the most tiles that add to one row of dq
};

int64_t key_rows_of(const attention::Problem& problem) {
  return int64_t{problem.packed ? 1 : problem.batch} * problem.keys.rows;
}

// The most rows that `PartialSums` may have.
int64_t most_partial_rows(const attention::Problem& problem, int blocks) {
  if (problem.heads == problem.kv_heads) return 0;  // also if both are 0
  return std::min(key_rows_of(problem) * problem.heads,
                  int64_t{most_parted_rounds} * blocks * key_rows);
}

// A whole group in one tile needs no sums of dk and dv in memory, but may leave blocks idle.
int heads_of_tile(const attention::Problem& problem, const Estimate& estimate, int head_dim,
                  int blocks) {
  const int group = problem.group_size();
  int best = group;
  double least = INFINITY;
  for (int parts = 1; parts <= group; ++parts) {
    const int64_t rows = parts == 1 ? 0 : key_rows_of(problem) * problem.kv_heads * parts;
    if (rows > most_partial_rows(problem, blocks)) break;
    if (group % parts != 0) continue;

    const int heads = group / parts;
    const double rounds = static_cast<double>(estimate.tiles) * problem.kv_heads * parts / blocks;
    const double shared_out =
        (estimate.tapers ? rounds : std::ceil(rounds)) * (estimate.mean * heads + tile_time);
    const double bytes = static_cast<double>(rows) * 2 * head_dim * 2 * sizeof(float);
    const double time = std::max(shared_out, 1.0 * estimate.longest * heads + tile_time) +
                        (parts == 1 ? 0 : launch_time + bytes * byte_time);
    if (time < least) {
      least = time;
      best = heads;
    }
  }
  return best;
}

// A relay spares the passes that clear and round the sums, but its tiles start one after another.
bool relay_pays(const Problem& problem, const Estimate& estimate, int head_dim) {
  const double rows = static_cast<double>(Scratch::rows_of(problem)) * problem.forward.heads;
  const double bytes = rows * head_dim * (2 * sizeof(float) + sizeof(uint16_t));
  return (estimate.relay_length - 1) * relay_time < launch_time + bytes * byte_time;
}

// Narrow rounds keep the tiles of a lane close together, so that they find its queries and sums in
// the L2. README.md has the reasons for wider ones.
void choose_rounds(Plan& plan, const Estimate& estimate, int blocks) {
  const auto lanes_for = [&](double tiles) {
    return static_cast<unsigned>(std::min<double>(std::ceil(tiles), plan.lanes));
  };
  const double lag = plan.relays ? std::clamp(std::log2(estimate.relay_length) - 1, 2.0, 5.0) : 0;
  plan.round_lanes = std::max(lanes_for(lag * blocks / (estimate.mean * plan.heads)), 1U);
  plan.last_lanes = plan.round_lanes;
  if (!estimate.tapers) return;

  const unsigned wave = std::max(blocks / plan.slots, 1U);
  const unsigned waves = ceil_div(plan.lanes, wave);
  const bool waves_pair = waves % 2 == 0 && plan.tiles() >= 0.9 * waves * blocks;
  if (!plan.relays && estimate.is_exact && waves_pair) {
    plan.round_lanes = wave;
    plan.last_lanes = plan.lanes - (waves - 1) * wave;
    plan.upward_from = 1;
    return;
  }
  plan.last_lanes = std::max(plan.last_lanes, lanes_for(2.0 * blocks / plan.slots));
  if (!plan.relays && plan.last_lanes < plan.lanes) plan.upward_from = plan.last_round();
}

size_t scratch_bytes(const Problem& problem, int head_dim) {
  const Needs most = needs_of(problem, Plan{.relays = true}, head_dim);
  return round_up(Scratch::bytes(problem, most), workspace_alignment);
}

}  // namespace

attention::Problem reading_d_out(const Problem& problem) {
  attention::Problem forward = problem.forward;
  forward.out = problem.d_out;
  return forward;
}

const char* refuse(const Problem& problem, int head_dim, bool is_general) {
  const attention::Problem& forward = problem.forward;
  if (!problem.has_scores()) return "needs a query, a key and a head";
  if (const char* reason = refuse_options(
          forward, {Option::bias, Option::mask, Option::block_mask, Option::out_dtype})) {
    return reason;
  }
  if (const char* reason =
          attention::sm90::refuse(reading_d_out(problem), head_dim, head_dim, is_general)) {
    return reason;
  }
  const auto is_in_chunks = [](const View& view) { return is_in_words(view, 2, 0, 16); };
  if (!is_in_chunks(problem.dq) || !is_in_chunks(problem.dk) || !is_in_chunks(problem.dv)) {
    return "needs gradients with dense rows that start at multiples of 16 bytes";
  }
  if (KeySlots<key_rows>(forward).count() > std::numeric_limits<int>::max() / 16 / forward.heads) {
    return "needs fewer than 2^27 tiles of 128 keys";
  }
  return nullptr;
}

Plan plan_for(const Problem& problem, int head_dim, int blocks) {
  const attention::Problem& forward = problem.forward;
  const int sequences = forward.packed ? 1 : forward.batch;
  const Estimate estimate(forward, query_rows_for(head_dim));

  Plan plan;
  plan.query_rows = query_rows_for(head_dim);
  plan.heads = heads_of_tile(forward, estimate, head_dim, blocks);
  plan.lanes = sequences * (forward.heads / plan.heads);
  plan.slots = static_cast<unsigned>(KeySlots<key_rows>(forward).count() / sequences);
  plan.relays = problem.deterministic || relay_pays(problem, estimate, head_dim);
  choose_rounds(plan, estimate, blocks);
  return plan;
}

Needs needs_of(const Problem& problem, const Plan& plan, int head_dim) {
  const int64_t rows = plan.relays ? Scratch::rows_of(problem) * problem.forward.heads : 0;
  return {.sum_width = head_dim, .counters = Counters::count(rows), .rounds_sums = plan.relays};
}

PartialSums partial_sums_of(const Problem& problem, const Plan& plan, int head_dim,
                            void* workspace) {
  const attention::Problem& forward = problem.forward;
  if (plan.heads == forward.group_size()) return {};
  return {.data = static_cast<float*>(workspace) + scratch_bytes(problem, head_dim) / sizeof(float),
          .width = head_dim,
          .parts = forward.group_size() / plan.heads,
          .batch_rows = forward.packed ? 0 : forward.keys.rows,
          .run_rows = key_rows_of(forward)};
}

size_t workspace_bytes(const Problem& problem, int head_dim, int blocks) {
  return scratch_bytes(problem, head_dim) +
         most_partial_rows(problem.forward, blocks) * 2 * head_dim * sizeof(float);
}

}  // namespace treadle::attention::backward::sm90
