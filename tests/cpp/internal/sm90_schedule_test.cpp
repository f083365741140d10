#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "attention/kernels.h"
#include "attention/sm90/schedule.h"

namespace treadle::attention::sm90 {
namespace {

constexpr int blocks = 5;
constexpr int key_rows = 128;

Problem dense(int batch, int queries, int keys, Masking masking) {
  return {.queries = {.rows = queries},
          .keys = {.rows = keys},
          .batch = batch,
          .heads = 6,
          .kv_heads = 2,
          .masking = masking};
}

std::vector<Tile> tiles_of(const Problem& problem, int tile_rows) {
  const Schedule schedule(problem, tile_rows, key_rows, blocks);
  auto count = static_cast<size_t>(Schedule::most_tiles(problem, tile_rows));
  std::vector<Span> slots;
  if (schedule.has_slots()) {
    for (int index = 0; index < Entry::count(problem); ++index) {
      const Entry entry(problem, index);
      for (Span span : {entry.sequence, entry.padding}) {
        span.first_slot = static_cast<int>(slots.size());
        slots.insert(slots.end(), schedule.tiles_of(span), span);
      }
    }
    EXPECT_LE(slots.size(), count);
    count = slots.size();
  }
  std::vector<Tile> tiles(count * problem.heads);
  for (unsigned index = 0; index < tiles.size(); ++index) {
    tiles[index] = schedule.tile(index, slots.data());
  }
  return tiles;
}

// Calls `check(tile, row)` for every row of every tile, and expects each query to come up once.
template <class Check>
void expect_each_query_once(const Problem& problem, const std::vector<Tile>& tiles,
                            const Check& check) {
  const int batch = problem.packed ? 1 : problem.batch;
  std::vector<int> visits(static_cast<size_t>(batch) * problem.heads * problem.queries.rows);
  for (const Tile& tile : tiles) {
    ASSERT_GT(tile.queries.count, 0);
    ASSERT_EQ(tile.kv_head, tile.head / problem.group_size());
    for (int row = 0; row < tile.queries.count; ++row) {
      ++visits.at((tile.batch % batch * problem.heads + tile.head) * problem.queries.rows +
                  tile.queries.first + row);
      check(tile, row);
    }
  }
  EXPECT_EQ(visits, std::vector<int>(visits.size(), 1));
}

TEST(HopperSchedule, DenseTilesCoverEachQueryOnceWithItsBand) {
  for (const int tile_rows : {64, 128, 192}) {
    for (const int queries : {1, 63, 64, 65, 128, 191, 193, 385, 777}) {
      const Problem problem = dense(3, queries, 200, {.right = 0});
      const std::vector<Tile> tiles = tiles_of(problem, tile_rows);
      expect_each_query_once(problem, tiles, [&](const Tile& tile, int row) {
        const int query = tile.queries.first + row;
        EXPECT_EQ(tile.band().key_end(row), std::max(query + 201 - queries, 0));
      });
      // A dense tensor's map clips nowhere else than at its last row.
      for (const Tile& tile : tiles) {
        EXPECT_LE(tile.queries.count, tile_rows);
        EXPECT_TRUE(tile.queries.count % consumer_rows == 0 ||
                    tile.queries.first + tile.queries.count == queries);
      }
    }
  }
}

TEST(HopperSchedule, PackedTilesCoverTheRowsOutsideTheOffsetsToo) {
  const std::array<int32_t, 5> offsets{70, 70, 75, 400, 529};
  const RowLayout layout{.rows = 800, .offsets = offsets.data(), .offset_stride = 1};
  Problem problem = dense(4, 0, 0, {});
  problem.queries = problem.keys = layout;
  problem.packed = true;
  expect_each_query_once(problem, tiles_of(problem, 128), [&](const Tile& tile, int row) {
    const int query = tile.queries.first + row;
    if (query < offsets.front() || query >= offsets.back()) {
      EXPECT_EQ(tile.keys.count, 0);
      return;
    }
    const auto* const end = std::ranges::upper_bound(offsets, query);
    EXPECT_EQ(tile.keys.first, end[-1]);
    EXPECT_EQ(tile.keys.count, end[0] - end[-1]);
  });
}

TEST(HopperSchedule, PaddedWindowedTilesSeeTheirKeysAndLoadNoPadding) {
  const std::array<int32_t, 3> queries{300, 0, 129};
  const std::array<int32_t, 3> keys{390, 7, 400};
  const std::array<int32_t, 3> starts{0, 7, 205};
  Problem problem = dense(3, 300, 400, {.left = 100, .right = 3});
  problem.q_lengths = {queries.data(), 1, true};
  problem.kv_lengths = {keys.data(), 1, true};
  problem.kv_starts = {starts.data(), 1, true};
  expect_each_query_once(problem, tiles_of(problem, 128), [&](const Tile& tile, int row) {
    const int query = tile.queries.first + row;
    if (query >= queries[tile.batch]) {
      EXPECT_EQ(tile.keys.count, 0);
      return;
    }
    const int diagonal = query + keys[tile.batch] - queries[tile.batch];
    EXPECT_GE(tile.keys.first, starts[tile.batch]);
    EXPECT_EQ(tile.keys.first + tile.keys.count, keys[tile.batch]);
    EXPECT_EQ(tile.first_key + tile.band().key_begin(row),
              std::max(diagonal - 100, starts[tile.batch]));
    EXPECT_EQ(tile.first_key + tile.band().key_end(row), std::min(diagonal + 4, keys[tile.batch]));
    EXPECT_LT(tile.band().key_begin(0), Dropout::span);
  });
}

// Whether a tile's row sees the keys that its sequence's band gives it, all within its steps.
bool sees_its_keys(const Problem& problem, const Tile& tile, int row) {
  const Sequence sequence = problem.sequence(tile.batch);
  const int query = tile.queries.first + row - sequence.queries.first;
  const int begin = tile.keys.first + tile.band().key_begin(row);
  const int end = tile.keys.first + tile.band().key_end(row);
  if (query < 0 || query >= sequence.queries.count) return tile.keys.count == 0;
  const Band band = sequence.band;
  if (band.key_begin(query) == band.key_end(query)) return begin == end;
  return begin == sequence.keys.first + band.key_begin(query) &&
         end == sequence.keys.first + band.key_end(query) &&
         end <= tile.keys.first + key_rows * tile.steps_before(row + 1, key_rows);
}

void expect_every_score_once(Problem problem) {
  problem.heads = problem.kv_heads = 2;
  for (const int tile_rows : {64, 128, 192}) {
    for (const bool aligns_keys : {false, true}) {
      problem.scores.block_mask.blocks.given = aligns_keys;
      int wrong = 0;
      expect_each_query_once(problem, tiles_of(problem, tile_rows), [&](const Tile& tile, int row) {
        wrong += sees_its_keys(problem, tile, row) ? 0 : 1;
      });
      ASSERT_EQ(wrong, 0) << "tiles of " << tile_rows << " rows";
    }
  }
}

TEST(HopperSchedule, CoversEveryScoreOnceAtEverySmallLength) {
  for (const Masking masking : {Masking{}, Masking{.right = 0}, Masking{.left = 70, .right = 3},
                                Masking{.left = 0, .right = 0, .shift = -5, .top_left = true}}) {
    for (int queries = 1; queries <= 400; ++queries) {
      for (const int keys : {0, 1, 127, 128, 129, queries, 500}) {
        ASSERT_NO_FATAL_FAILURE(expect_every_score_once(dense(2, queries, keys, masking)))
            << queries << " queries, " << keys << " keys";
      }
    }
  }
}

TEST(HopperSchedule, CoversEveryScoreOnceWhereverSequencesEnd) {
  constexpr std::array edges{0, 1, 63, 64, 65, 128, 129, 192, 193, 260};
  for (int number = 0; number < 10'000; ++number) {
    const std::array<int32_t, 3> offsets{edges[number % 10], edges[number / 10 % 10],
                                         edges[number / 100 % 10]};
    if (!std::ranges::is_sorted(offsets)) continue;
    const std::array<int32_t, 2> lengths{std::min(edges[number / 1000], offsets[1] - offsets[0]),
                                         std::min(edges[number / 1000], offsets[2] - offsets[1])};
    Problem problem = dense(2, edges.back(), edges.back(), {.left = 70, .right = 0});
    problem.q_lengths = problem.kv_starts = {lengths.data(), 1, true};
    ASSERT_NO_FATAL_FAILURE(expect_every_score_once(problem)) << "padded " << number;
    problem.queries = problem.keys = {edges.back(), offsets.data(), 1};
    problem.packed = true;
    ASSERT_NO_FATAL_FAILURE(expect_every_score_once(problem)) << "packed " << number;
  }
}

TEST(HopperSchedule, CausalWorkEndsLongestFirst) {
  const std::vector<Tile> tiles = tiles_of(dense(3, 512, 512, {.right = 0, .top_left = true}), 128);
  std::vector<int> steps;
  steps.reserve(tiles.size());
  for (const Tile& tile : tiles) steps.push_back(tile.steps_before(tile.queries.count, 128));
  EXPECT_EQ(std::vector(steps.begin(), steps.begin() + 5), (std::vector{4, 3, 2, 1, 4}));
  EXPECT_TRUE(std::is_sorted(steps.rbegin(), steps.rbegin() + 2L * blocks));
}

TEST(HopperSchedule, QueriesThatSeeNoKeyTakeOneStep) {
  const Tile tile = tiles_of(dense(1, 256, 1, {.right = 0}), 256).front();
  EXPECT_EQ(tile.band().key_end(63), 0);
  EXPECT_EQ(tile.steps_before(64, 128), 1);
}

#ifdef TREADLE_WITH_CUDA
std::string choice(int batch, int tokens, int head_dim, Masking masking) {
  Problem problem = dense(batch, tokens, tokens, masking);
  problem.dtype = problem.out_dtype = DType::bfloat16;
  problem.head_dim = problem.value_dim = head_dim;
  problem.q = problem.k = problem.v = problem.out = {.row_stride = 512, .channel_stride = 1};
  const Device hopper{.id = {TREADLE_CUDA, 0}, .compute_capability = 90, .multiprocessors = 132};
  return select_kernel(kernels(), problem, hopper, nullptr).name;
}

TEST(HopperChoice, TallTilesNeedLongSequencesAndEnoughOfThem) {
  EXPECT_EQ(choice(8, 3000, 128, Masking{}), "sm90_d128_tall");
  EXPECT_EQ(choice(8, 3000, 40, {.right = 0}), "sm90_d64_tall");
  EXPECT_EQ(choice(1, 3000, 128, {.right = 0}), "sm90_d128");
  EXPECT_EQ(choice(500, 256, 128, Masking{}), "sm90_d128");
  EXPECT_EQ(choice(500, 1, 64, Masking{}), "sm90_d64");
  EXPECT_EQ(choice(22, 192, 128, Masking{}), "sm90_d128_tall");  // one full round
  EXPECT_EQ(choice(23, 192, 128, Masking{}), "sm90_d128");
}
#endif

}  // namespace
}  // namespace treadle::attention::sm90
