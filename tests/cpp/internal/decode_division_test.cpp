// The decoding kernels' division of work, walked on the CPU as their blocks walk it.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "attention/decode/even_cuts.h"

namespace treadle::attention::decode {
namespace {

constexpr int key_rows = 4;

struct Batch {
  std::vector<int32_t> queries;
  std::vector<int32_t> keys;
  int group_size = 4;
  Masking masking;
  int splits = 0;
  bool batch_invariant = false;
  std::vector<int32_t> offsets;  // of packed queries

  Problem problem() const {
    return {
        .queries = offsets.empty() ? RowLayout{40} : RowLayout{offsets.back(), offsets.data(), 1},
        .keys = {.rows = 300},
        .packed = !offsets.empty(),
        .batch = static_cast<int>(keys.size()),
        .heads = 2 * group_size,
        .kv_heads = 2,
        .masking = masking,
        .q_lengths = {queries.data(), 1, true},
        .kv_lengths = {keys.data(), 1, true},
        .splits = splits,
        .batch_invariant = batch_invariant};
  }
};

struct Walk {
  explicit Walk(const Division& division) {
    if (const EvenCuts cuts(division); cuts) {
      for (int block = 0; block < cuts.blocks(); ++block) segments.push_back(cuts.segment(block));
      for (int head = 0; head < cuts.seams(); ++head) seams.push_back(cuts.seam(head));
      return;
    }
    const Problem& problem = division.problem();
    int64_t steps = 0;
    for (int batch = 0; batch < problem.batch; ++batch) steps += division.steps_of(batch);
    for (int block = 0; block < division.crew().blocks(); ++block) {
      Stretch stretch = Stretch::of(division.crew(), block, steps);
      Seam seam;
      int taken = 0;
      for (Segment segment; stretch.next(division, segment, seam);) {
        segments.push_back(segment);
        taken += ceil_div(std::max(segment.key_end - segment.key_begin, 0), key_rows);
      }
      most_steps = std::max(most_steps, taken);
      seams.push_back(seam);
    }
    for (int head = 0; division.has_fixed_cuts() && head < 2 * problem.batch; ++head) {
      seams.push_back(division.fixed_seam(problem.sequence(head / 2), head / 2, head % 2));
    }
  }

  std::vector<Segment> segments;
  std::vector<Seam> seams;
  int most_steps = 0;
};

using Row = std::tuple<int, int, int>;  // sequence, KV head, and row of its group

Row row_of(const GroupRows& rows, int index) {
  return {rows.batch, rows.kv_head, rows.first + index};
}

// The keys that reach each row's result, directly or through the workspace.
std::map<Row, std::vector<int>> keys_of_results(const Division& division) {
  const Walk walk(division);
  std::map<Row, std::vector<int>> results;
  std::map<int64_t, std::pair<Row, std::vector<int>>> parts;
  for (const Segment& segment : walk.segments) {
    for (int index = 0; index < segment.rows.count; ++index) {
      const int query = (segment.rows.first + index) / division.group_size();
      std::vector<int> keys;
      for (int key = std::max(segment.key_begin, segment.band.key_begin(query));
           key < std::min(segment.key_end, segment.band.key_end(query)); ++key) {
        keys.push_back(key);
      }
      const Row row = row_of(segment.rows, index);
      EXPECT_TRUE(segment.part < 0 || segment.part + index < division.part_rows());
      EXPECT_TRUE(segment.part < 0 ? results.emplace(row, keys).second
                                   : parts.try_emplace(segment.part + index, row, keys).second);
    }
  }
  for (const Seam& seam : walk.seams) {
    for (int index = seam.sharer; seam.parts > 1 && index < seam.rows.count;
         index += seam.sharers) {
      std::vector<int> keys;
      for (int64_t part = 0; part < seam.parts; ++part) {
        const auto& [row, own] = parts.at(seam.first + part * seam.rows.count + index);
        EXPECT_EQ(row, row_of(seam.rows, index));
        keys.insert(keys.end(), own.begin(), own.end());
      }
      EXPECT_TRUE(results.emplace(row_of(seam.rows, index), keys).second);
    }
  }
  return results;
}

std::map<Row, std::vector<int>> visible_keys(const Problem& problem, int most_queries) {
  std::map<Row, std::vector<int>> results;
  for (int batch = 0; batch < problem.batch; ++batch) {
    const Sequence sequence = problem.sequence(batch);
    const int queries = sequence.queries.count <= most_queries ? sequence.queries.count : 0;
    for (int row = 0; row < queries * problem.group_size(); ++row) {
      const int query = row / problem.group_size();
      std::vector<int> keys;
      for (int key = sequence.band.key_begin(query); key < sequence.band.key_end(query); ++key) {
        keys.push_back(key);
      }
      results[{batch, 0, row}] = results[{batch, 1, row}] = keys;
    }
  }
  return results;
}

TEST(DecodingDivision, EveryRowGetsEachOfItsKeysOnce) {
  std::mt19937 random(1);  // NOLINT(*-msc51-cpp,*-msc32-c)
  const auto pick = [&](std::initializer_list<int> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int trial = 0; trial < 600; ++trial) {
    Batch batch{.group_size = pick({1, 3, 4, 8, 32}),
                .splits = pick({0, 0, 0, 1, 3, 128}),
                .batch_invariant = pick({0, 0, 1}) == 1};
    if (pick({0, 1}) == 1) batch.masking.right = 0;
    if (pick({0, 0, 1}) == 1) batch.masking.left = pick({0, 9, 100});
    for (int count = pick({1, 2, 7}); count > 0; --count) {
      batch.queries.push_back(pick({0, 1, 1, 2, 16, 17, 40}));
      batch.keys.push_back(pick({0, 1, 4, 5, 63, 299, 300}));
    }
    if (pick({0, 1}) == 1) {
      batch.offsets = {3};
      for (const int count : batch.queries) batch.offsets.push_back(batch.offsets.back() + count);
    }
    const int most_queries = pick({few_queries, max_count});
    const Crew crew{pick({1, 2, 13, 264}), pick({1, 2}), key_rows, pick({0, 1, 4})};
    const Division division(batch.problem(), crew, most_queries);
    ASSERT_EQ(keys_of_results(division), visible_keys(batch.problem(), most_queries))
        << "trial " << trial;
  }
}

TEST(DecodingDivision, EvenCutsCoverBatchesWithoutLengths) {
  int cut = 0;
  for (const int sequences : {1, 2, 3, 7, 16, 33}) {
    for (const int keys : {0, 1, 9, 64, 299}) {
      for (const int teams : {1, 4, 16, 33}) {
        const Problem problem{.queries = {.rows = 1 + keys % 7},
                              .keys = {.rows = keys},
                              .batch = sequences,
                              .heads = 8,
                              .kv_heads = 2,
                              .masking = {.left = teams == 16 ? 50 : Masking::open, .right = 0}};
        const Division division(problem, {teams, 2, key_rows, 4}, max_count);
        ASSERT_LE(EvenCuts(division).blocks(), division.crew().blocks());
        ASSERT_EQ(keys_of_results(division), visible_keys(problem, max_count));
        cut += EvenCuts(division).seams() > 0 ? 1 : 0;
      }
    }
  }
  EXPECT_GT(cut, 10);
}

TEST(DecodingDivision, BlocksGetEqualWorkOnARaggedBatch) {
  const Batch batch{.queries = {1, 1, 1, 1}, .keys = {300, 4, 0, 92}};
  EXPECT_EQ(Walk(Division(batch.problem(), {10, 2, key_rows}, max_count)).most_steps, 10);
}

TEST(DecodingDivision, InvariantCutsIgnoreTheBatchAndTheBlocks) {
  const auto cuts = [](const Batch& batch, int blocks) {
    std::set<int> found;
    for (const Segment& segment :
         Walk(Division(batch.problem(), {blocks, 1, key_rows, blocks % 3}, max_count)).segments) {
      if (segment.band.keys == 250) found.insert(segment.key_begin);
    }
    return found;
  };
  const auto alone = cuts({.queries = {2}, .keys = {250}, .batch_invariant = true}, 264);
  EXPECT_EQ(alone.size(), 8);
  EXPECT_EQ(cuts({.queries = {40, 2, 1}, .keys = {99, 250, 7}, .batch_invariant = true}, 5), alone);
}

}  // namespace
}  // namespace treadle::attention::decode
