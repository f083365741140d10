#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <tuple>
#include <vector>

#include "attention/backward/sm90/plan.h"

namespace treadle::attention::backward::sm90 {
namespace {

Problem dense(int batch, int queries, int keys, int heads, int kv_heads, Masking masking = {}) {
  return {.forward = {.queries = {.rows = queries},
                      .keys = {.rows = keys},
                      .batch = batch,
                      .heads = heads,
                      .kv_heads = kv_heads,
                      .masking = masking}};
}

// The tiles that have steps, in the order in which blocks take them.
std::vector<Tile> tiles_of(const attention::Problem& problem, const Plan& plan) {
  const KeySlots<key_rows> slots(problem);
  std::vector<Tile> tiles;
  for (unsigned index = 0; index < plan.tiles(); ++index) {
    const Place place(problem, plan, index);
    const KeyTile keys = slots[place.slot];
    const int before = working_sequence(slots[std::max(place.slot, 1U) - 1]);
    if (keys.is_seen()) tiles.push_back(tile_of(problem, plan, place, keys, before));
  }
  return tiles;
}

// The queries of a step: their sequence, their head and the first of them.
using StepRows = std::tuple<int, int, int>;

template <class Visit>
void for_each_step(const Tile& tile, const Plan& plan, const Visit& visit) {
  for (Step step = tile.first_step(); step.left > 0;
       step = Tile::after(step, tile.stride, plan.heads)) {
    visit(step, StepRows{tile.batch, tile.first_head + step.member, step.query});
  }
}

// Runs the tiles one by one, as a lone block would. If none of them then has to wait, the earliest
// unfinished tile can always go on, however many blocks there are. Gives which sums were closed.
std::map<StepRows, bool> run_relays(const std::vector<Tile>& tiles, const Plan& plan) {
  std::map<StepRows, unsigned> counters;
  std::map<StepRows, bool> closed;
  for (const Tile& tile : tiles) {
    for_each_step(tile, plan, [&](Step step, StepRows rows) {
      if (!tile.opens(step)) {
        EXPECT_EQ(counters[rows], tile.number);
      }
      if (!tile.closes(step)) counters[rows] = tile.number + 1;
      closed[rows] = tile.closes(step);
    });
  }
  return closed;
}

void expect_sound(const attention::Problem& problem, const Plan& plan) {
  const std::vector<Tile> tiles = tiles_of(problem, plan);
  for (const auto& [rows, is_closed] : run_relays(tiles, plan)) ASSERT_TRUE(is_closed);

  // Steps must show each score at most once, so it is enough that they show as many as the band.
  std::map<StepRows, int> next_keys;
  int64_t shown = 0;
  for (const Tile& tile : tiles) {
    const Sequence sequence = problem.sequence(tile.batch);
    ASSERT_EQ(tile.kv_head, (tile.first_head + plan.heads - 1) / problem.group_size());
    ASSERT_EQ(tile.keys.first, sequence.keys.first + tile.first_key);
    ASSERT_GE(tile.first_key, sequence.band.start);
    ASSERT_LE(tile.first_key + tile.keys.count, sequence.keys.count);
    ASSERT_LE(tile.keys.count, key_rows);
    ASSERT_TRUE(!problem.scores.dropout || tile.first_key % dropout_keys == 0);
    for_each_step(tile, plan, [&](Step step, StepRows rows) {
      ASSERT_TRUE(step.query >= 0 && step.query < sequence.queries.count);
      ASSERT_EQ(step.query % plan.query_rows, 0);
      ASSERT_EQ(tile.opens(step), !next_keys.contains(rows));
      ASSERT_GE(tile.first_key, next_keys[rows]);
      next_keys[rows] = tile.first_key + tile.keys.count;
      for (int row = 0; row < tile.keys.count; ++row) {
        const int begin = std::max(tile.band().key_begin(row), step.query);
        const int end = std::min(tile.band().key_end(row), step.query + plan.query_rows);
        if (begin >= end) continue;
        ASSERT_LT(tile.first_key + row, sequence.band.key_end(begin));
        ASSERT_GE(tile.first_key + row, sequence.band.key_begin(end - 1));
        shown += end - begin;
      }
    });
  }
  int64_t visible = 0;
  for (int index = 0; index < problem.batch; ++index) {
    const Sequence sequence = problem.sequence(index);
    for (int query = 0; query < sequence.queries.count; ++query) {
      visible += sequence.band.key_end(query) - sequence.band.key_begin(query);
    }
  }
  EXPECT_EQ(shown, visible * problem.heads);
}

class HopperBackward : public testing::Test {
 protected:
  int below(int end) { return static_cast<int>(random_() % end); }

  Problem any_problem(int rows) {
    const auto side = [&] {
      return below(3) == 0 ? Masking::open : int64_t{below(2)} * below(300);
    };
    const Masking masking{side(), side(), below(2) * (below(600) - 300), below(2) == 0};
    return dense(1 + below(4), 1 + below(rows), 1 + below(rows), 4, 1 << below(3), masking);
  }

  Plan any_plan(const attention::Problem& problem) {
    const int sequences = problem.packed ? 1 : problem.batch;
    Plan plan{.query_rows = 64 << below(2), .heads = std::max(problem.group_size() >> below(3), 1)};
    plan.lanes = sequences * problem.heads / plan.heads;
    plan.slots = static_cast<unsigned>(KeySlots<key_rows>(problem).count() / sequences);
    plan.round_lanes = 1 + below(static_cast<int>(plan.lanes));
    plan.last_lanes = 1 + below(static_cast<int>(plan.lanes));
    plan.upward_from = below(4);
    return plan;
  }

  std::vector<int32_t> any_values(int count, int most) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = below(most + 1);
    return values;
  }

 private:
  std::mt19937 random_{7};  // NOLINT(cert-msc*)
};

TEST_F(HopperBackward, DenseStepsShowEachVisibleScoreOnce) {
  for (int trial = 0; trial < 400; ++trial) {
    attention::Problem problem = any_problem(700).forward;
    problem.scores.dropout.threshold = below(2);
    expect_sound(problem, any_plan(problem));
  }
}

TEST_F(HopperBackward, PaddedStepsStayInsideTheirSequences) {
  for (int trial = 0; trial < 400; ++trial) {
    attention::Problem problem = any_problem(700).forward;
    const auto q_lengths = any_values(problem.batch, problem.queries.rows);
    const auto kv_lengths = any_values(problem.batch, problem.keys.rows);
    const auto kv_starts = any_values(problem.batch, problem.keys.rows / 2);
    problem.q_lengths = {q_lengths.data(), 1, true};
    problem.kv_lengths = {kv_lengths.data(), 1, true};
    problem.kv_starts = {kv_starts.data(), 1, true};
    expect_sound(problem, any_plan(problem));
  }
}

TEST_F(HopperBackward, PackedStepsStayInsideTheirSequences) {
  for (int trial = 0; trial < 400; ++trial) {
    attention::Problem problem = any_problem(1500).forward;
    auto q_offsets = any_values(problem.batch + 1, problem.queries.rows);
    auto k_offsets = any_values(problem.batch + 1, problem.keys.rows);
    std::ranges::sort(q_offsets);
    std::ranges::sort(k_offsets);
    problem.packed = true;
    problem.queries = {problem.queries.rows, q_offsets.data(), 1};
    problem.keys = {problem.keys.rows, k_offsets.data(), 1};
    expect_sound(problem, any_plan(problem));
  }
}

TEST_F(HopperBackward, NoTileWaitsForOneThatBadOffsetsHide) {
  int orphans = 0;
  for (int trial = 0; trial < 400; ++trial) {
    attention::Problem problem = dense(6, 2000, 2000, 2, 2).forward;
    const auto offsets = any_values(problem.batch + 1, 2100);
    problem.packed = true;
    problem.queries = problem.keys = {2000, offsets.data(), 1};
    const Plan plan = any_plan(problem);
    const std::vector<Tile> tiles = tiles_of(problem, plan);
    run_relays(tiles, plan);
    for (const Tile& tile : tiles) orphans += tile.number > 0 && tile.opens_from == 0 ? 1 : 0;
  }
  EXPECT_GT(orphans, 0);
}

#ifdef TREADLE_WITH_CUDA

constexpr int blocks = 132;
constexpr Masking causal{.right = 0};

TEST_F(HopperBackward, ChosenPlansAreSoundAndFitTheWorkspace) {
  for (int trial = 0; trial < 400; ++trial) {
    Problem problem = any_problem(900);
    problem.deterministic = below(2) == 0;
    const int head_dim = 64 << below(2);
    const int resident = 1 + below(20);
    const Plan plan = plan_for(problem, head_dim, resident);
    EXPECT_TRUE(plan.relays || !problem.deterministic);
    expect_sound(problem.forward, plan);

    const size_t bytes = workspace_bytes(problem, head_dim, resident);
    const size_t scratch = Scratch::bytes(problem, needs_of(problem, plan, head_dim));
    std::vector<float> workspace(bytes / sizeof(float));
    const PartialSums partial = partial_sums_of(problem, plan, head_dim, workspace.data());
    EXPECT_LE(scratch, bytes);
    if (partial.data == nullptr) continue;
    EXPECT_GE(partial.data, workspace.data() + scratch / sizeof(float));
    EXPECT_LE(partial.at(0, 0, problem.forward.heads / plan.heads),
              workspace.data() + workspace.size());
  }
}

TEST_F(HopperBackward, ShortSequencesAreRelayedAndLongOnesOnlyOnRequest) {
  EXPECT_TRUE(plan_for(dense(20, 900, 900, 16, 16, causal), 128, blocks).relays);
  EXPECT_FALSE(plan_for(dense(1, 20000, 20000, 16, 16, causal), 128, blocks).relays);
}

TEST_F(HopperBackward, GroupsAreCutOnlyWhereBlocksWouldIdle) {
  EXPECT_EQ(plan_for(dense(8, 4000, 4000, 32, 8, causal), 128, blocks).heads, 4);
  EXPECT_LE(plan_for(dense(1, 2000, 2000, 32, 1, causal), 128, blocks).heads, 4);
}

TEST_F(HopperBackward, TheWorkspaceOfShortPackedSequencesFollowsTheirTokens) {
  Problem problem = dense(12288, 12288, 12288, 16, 16);
  problem.forward.packed = true;
  EXPECT_LT(workspace_bytes(problem, 128, blocks), 1.1 * 12288 * 16 * 128 * sizeof(float));
}

#endif

}  // namespace
}  // namespace treadle::attention::backward::sm90
