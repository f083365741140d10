#include <gtest/gtest.h>

#include <vector>

#include "matmul/thin/division.h"

namespace treadle::matmul::thin {
namespace {

constexpr int multiprocessors = 132;
constexpr int half_shared_bytes = 113 * 1024;

std::vector<Extent> extents() {
  std::vector<Extent> all;
  for (const int rows : {1, 9, 17, 33, 64, 65, 128}) {
    for (const int columns : {1, 65, 128, 1000, 4096, 6144, 28672, 128256}) {
      for (const int depth : {1, 64, 65, 129, 600, 4096, 14336}) {
        for (const int outer : {1, 8, 300}) {
          all.push_back({.rows = rows, .columns = columns, .depth = depth, .outer = outer});
        }
        all.push_back({.rows = rows, .columns = columns, .depth = depth, .is_gated = true});
      }
    }
  }
  return all;
}

Division divide(const Extent& extent) {
  return {extent, choose_cut(extent, multiprocessors), multiprocessors};
}

testing::Message sizes_of(const Extent& extent) {
  return testing::Message() << extent.outer << " of " << extent.rows << " x " << extent.columns
                            << " x " << extent.depth << (extent.is_gated ? ", gated" : "");
}

TEST(ThinMatmul, SplitsCoverKAndNoneIsEmpty) {
  for (const Extent& extent : extents()) {
    SCOPED_TRACE(sizes_of(extent));
    const Division division = divide(extent);
    int next = 0;
    for (int split = 0; split < division.splits; ++split) {
      ASSERT_EQ(division.first_step(split), next);
      ASSERT_GT(division.steps_of(split), 0);
      next += division.steps_of(split);
    }
    ASSERT_EQ(next, ceil_div(extent.depth, division.step_depth()));
  }
}

TEST(ThinMatmul, BlocksFitTheHardware) {
  for (const Extent& extent : extents()) {
    SCOPED_TRACE(sizes_of(extent));
    const Division division = divide(extent);
    ASSERT_LE(division.splits, most_splits);
    ASSERT_TRUE(division.stages >= 1 && division.stages <= most_stages);
    ASSERT_TRUE(!extent.is_gated || division.slabs % 2 == 0);
    ASSERT_LE(division.shared_bytes, division.splits > 2 ? half_shared_bytes : most_shared_bytes);
  }
}

// The producer would overwrite the sums, and the cluster's barriers are counted for one tile.
TEST(ThinMatmul, ABlockThatStaysKeepsItsSumsApartAndHasNoCluster) {
  for (const Extent& extent : extents()) {
    SCOPED_TRACE(sizes_of(extent));
    const Division division = divide(extent);
    ASSERT_LE(division.clusters, division.tiles);
    if (division.clusters == division.tiles) continue;
    ASSERT_GE(division.sums_offset, division.ring_bytes());
    ASSERT_EQ(division.splits, 1);
  }
}

}  // namespace
}  // namespace treadle::matmul::thin
