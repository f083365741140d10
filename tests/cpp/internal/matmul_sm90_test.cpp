#include <gtest/gtest.h>

#include <array>
#include <set>
#include <vector>

#include "matmul/sm90/division.h"
#include "matmul/sm90/schedule.h"

namespace treadle::matmul::sm90 {
namespace {

constexpr int clusters = 66;

std::vector<Extent> extents() {
  std::vector<Extent> all;
  for (int rows = 1; rows < 36 * tile_rows; rows += tile_rows - 1) {
    for (const int columns : {1, 64, 65, 256, 257, 700, 1281}) {
      all.push_back({.rows = rows, .columns = columns, .depth = 1});
      all.push_back(
          {.rows = rows, .columns = columns, .depth = 1, .outer = 2, .inner = 3, .is_gated = true});
    }
  }
  return all;
}

void expect_each_tile_once(const Extent& extent, int width) {
  const Schedule schedule(extent, width);
  std::set<std::array<int, 4>> seen;
  int64_t inside = 0;
  for (unsigned index = 0; index < schedule.pairs() * pair_blocks; ++index) {
    const Tile tile = schedule.tile(index / pair_blocks, index % pair_blocks);
    ASSERT_TRUE(seen.insert({tile.outer, tile.inner, tile.row, tile.column}).second);
    ASSERT_TRUE(tile.outer >= 0 && tile.outer < extent.outer);
    ASSERT_TRUE(tile.inner >= 0 && tile.inner < extent.inner);
    ASSERT_TRUE(tile.row >= 0 && tile.row < extent.rows && tile.row % tile_rows == 0);
    ASSERT_TRUE(tile.column >= 0 && tile.column % extent.tile_columns(width) == 0);
    inside += tile.column < extent.columns ? 1 : 0;
  }
  EXPECT_EQ(inside, extent.matrices() * extent.row_tiles() * extent.column_tiles(width));
  EXPECT_LE(std::ssize(seen), inside + extent.matrices());
}

TEST(Sm90Matmul, TakesEachTileOnce) {
  for (const Extent& extent : extents()) {
    SCOPED_TRACE(testing::Message() << extent.rows << " x " << extent.columns);
    expect_each_tile_once(extent, wide);
    expect_each_tile_once(extent, narrow);
  }
}

// Blocks that disagreed would wait for bytes that never come.
TEST(Sm90Matmul, APairAgreesOnWhatItShares) {
  for (const Extent& extent : extents()) {
    const Schedule schedule(extent, wide);
    for (unsigned pair = 0; pair < schedule.pairs(); ++pair) {
      const Tile first = schedule.tile(pair, 0);
      const Tile second = schedule.tile(pair, 1);
      ASSERT_EQ(first.outer, second.outer);
      ASSERT_EQ(first.inner, second.inner);
      ASSERT_EQ(first.shares_a, second.shares_a);
      ASSERT_EQ(first.shares_a, first.row == second.row);
      ASSERT_NE(first.shares_a, first.column == second.column);
    }
  }
}

TEST(Sm90Matmul, ReachesTheLastTileOfAHugeProduct) {
  const Extent extent{.rows = (1 << 30) - 1, .columns = 255 * narrow, .depth = 1};
  const Schedule schedule(extent, narrow);
  const Tile last = schedule.tile(schedule.pairs() - 1, 1);
  EXPECT_EQ(last.row, (1 << 30) - tile_rows);
  EXPECT_EQ(last.column, 254 * narrow);
}

TEST(Sm90Matmul, DividesBetweenTilesAndOnlyToSaveARound) {
  int divided = 0;
  for (Extent extent : extents()) {
    extent.columns *= 9;
    extent.depth = 4096;
    Extent first = extent;
    first.columns = divide(extent, clusters).wide_columns;
    if (first.columns == extent.columns) continue;
    ++divided;
    ASSERT_TRUE(first.columns > 0 && first.columns < extent.columns);
    ASSERT_EQ(first.columns % extent.tile_columns(wide), 0);
    ASSERT_LT(rounds(first, wide, clusters), rounds(extent, wide, clusters));
  }
  EXPECT_GT(divided, 0);
}

TEST(Sm90Matmul, NarrowTilesServeWhereWideOnesLeaveMultiprocessorsIdle) {
  EXPECT_TRUE(narrow_tiles_pay({.rows = 512, .columns = 4096, .depth = 4096}, clusters));
  EXPECT_FALSE(narrow_tiles_pay({.rows = 1024, .columns = 4096, .depth = 4096}, clusters));
  EXPECT_FALSE(narrow_tiles_pay({.rows = 8192, .columns = 8192, .depth = 4096}, clusters));
}

}  // namespace
}  // namespace treadle::matmul::sm90
