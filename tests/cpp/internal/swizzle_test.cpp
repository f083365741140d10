#include "cuda/swizzle.h"

#include <gtest/gtest.h>

#include <set>

namespace treadle::cuda {
namespace {

template <class Tile>
void expect_conflict_free_permutation() {
  std::set<uint32_t> offsets;
  for (int column = 0; column < Tile::columns; column += 8) {
    for (int first = 0; first < Tile::rows; first += 8) {
      std::set<uint32_t> banks;
      for (int row = first; row < first + 8; ++row) {
        offsets.insert(Tile::offset(row, column));
        banks.insert(Tile::offset(row, column) % 128);
      }
      EXPECT_EQ(banks.size(), 8);
    }
  }
  EXPECT_EQ(offsets.size(), sizeof(Tile) / 16);
  EXPECT_EQ(*offsets.rbegin(), sizeof(Tile) - 16);
}

TEST(Swizzle, EightRowsOfAChunkTouchEveryBank) {
  expect_conflict_free_permutation<SwizzledTile<16, 32>>();
  expect_conflict_free_permutation<SwizzledTile<64, 64>>();
  expect_conflict_free_permutation<SwizzledTile<64, 96>>();
  expect_conflict_free_permutation<SwizzledTile<80, 256>>();
}

template <class Tile>
void expect_moves_to_add_up() {
  for (int row = 0; row < Tile::rows; ++row) {
    for (int column = 0; column < Tile::columns; ++column) {
      const uint32_t from = Tile::offset(row % 8, column % 16);
      ASSERT_EQ(Tile::moved(from, row - row % 8, column - column % 16), Tile::offset(row, column));
    }
  }
}

TEST(Swizzle, AMovedOffsetIsThatOfTheSum) {
  expect_moves_to_add_up<SwizzledTile<32, 32>>();
  expect_moves_to_add_up<SwizzledTile<64, 96>>();
  expect_moves_to_add_up<SwizzledTile<80, 256>>();
}

}  // namespace
}  // namespace treadle::cuda
