// How CPU attention is cut into tasks, for more threads than a test machine may have.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "attention/cpu/schedule.h"

namespace treadle::attention {
namespace {

constexpr int panel_rows = 48;

Problem dense(int queries, int keys, int heads, int kv_heads, Masking masking) {
  return {.queries = {.rows = queries},
          .keys = {.rows = keys},
          .batch = 1,
          .heads = heads,
          .kv_heads = kv_heads,
          .head_dim = 64,
          .value_dim = 64,
          .masking = masking};
}

// Of the keys that a row of a dense problem sees, how many its tile holds.
int visible_keys(const Problem& problem, const CpuTile& tile, int64_t row) {
  const Band band = Band::of(problem.masking, problem.queries.rows, problem.keys.rows);
  const auto query = static_cast<int>(row / problem.group_size());
  return std::max(0, std::min(band.key_end(query), tile.key_end) -
                         std::max(band.key_begin(query), tile.key_begin));
}

void expect_every_score_once(const Problem& problem, int threads) {
  std::vector<int> counts(static_cast<size_t>(problem.queries.rows) * problem.group_size(), -1);
  for (const CpuTile& tile : schedule_for_cpu(problem, panel_rows, threads).tiles) {
    EXPECT_EQ(tile.first_row % panel_rows, 0);
    for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      counts.at(row) = std::max(counts.at(row), 0) + visible_keys(problem, tile, row);
    }
  }
  for (int row = 0; row < std::ssize(counts); ++row) {
    ASSERT_EQ(counts[row], visible_keys(problem, {.key_end = problem.keys.rows}, row)) << row;
  }
}

TEST(CpuSchedule, CoversEveryScoreOnce) {
  for (const Masking masking :
       {Masking{}, Masking{.right = 0}, Masking{.right = 0, .top_left = true},
        Masking{.left = 2000, .right = 30}}) {
    for (const int queries : {1, 21, 22, 48, 777, 3000}) {
      for (const int keys : {0, 1, 777, 1024, 50'000}) {
        for (const int threads : {1, 2, 16, 200}) {
          expect_every_score_once(dense(queries, keys, 6, 2, masking), threads);
        }
      }
    }
  }
}

TEST(CpuSchedule, CoversEveryScoreOnceAtEverySmallLength) {
  for (const Masking masking : {Masking{}, Masking{.right = 0}, Masking{.left = 9, .right = 2},
                                Masking{.left = 0, .right = 0, .shift = -5, .top_left = true}}) {
    for (int queries = 1; queries <= 2 * panel_rows + 1; ++queries) {
      for (int keys = 0; keys <= 2 * panel_rows + 1; ++keys) {
        expect_every_score_once(dense(queries, keys, 1, 1, masking), 1);
        expect_every_score_once(dense(queries, keys, 3, 1, masking), 16);
      }
    }
  }
}

TEST(CpuSchedule, MakesTheSplitsThatAreAskedFor) {
  for (const int splits : {1, 2, 7, 128}) {
    for (const int keys : {1, 100, 50'000}) {
      Problem problem = dense(1, keys, 6, 2, {});
      problem.splits = splits;
      EXPECT_EQ(schedule_for_cpu(problem, panel_rows, 4).tiles.size(), std::min(splits, keys));
      expect_every_score_once(problem, 4);
    }
  }
}

// The speed-up if time followed the number of scores, and each task went to the first free thread.
double speed_up(const Problem& problem, int threads) {
  std::vector<double> loads(threads);
  for (const CpuTile& tile : schedule_for_cpu(problem, panel_rows, threads).tiles) {
    double scores = 0;
    for (int row = 0; row < tile.rows; ++row) {
      scores += visible_keys(problem, tile, tile.first_row + row);
    }
    for (int head = 0; head < problem.kv_heads; ++head) *std::ranges::min_element(loads) += scores;
  }
  return std::accumulate(loads.begin(), loads.end(), 0.0) / std::ranges::max(loads);
}

TEST(CpuSchedule, KeepsSixteenThreadsBusy) {
  for (const Masking masking : {Masking{}, Masking{.right = 0}}) {
    EXPECT_GT(speed_up(dense(4096, 4096, 8, 8, masking), 16), 15.5);
    EXPECT_GT(speed_up(dense(777, 777, 9, 3, masking), 16), 12);
    EXPECT_GT(speed_up(dense(3000, 3000, 1, 1, masking), 16), 14);
    EXPECT_GT(speed_up(dense(1, 16384, 8, 1, masking), 16), 15.5);
  }
}

}  // namespace
}  // namespace treadle::attention
