#include "attention/cuda/slots.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <vector>

namespace treadle::attention {
namespace {

constexpr int tile_rows = 4;
constexpr int rows = 9;

using Offsets = std::array<int32_t, 4>;

// What the tile that holds a query tells it: its first key, and how many it sees.
using Sight = std::pair<int, int>;

// For each query, what every tile that holds it says.
std::vector<std::vector<Sight>> sights_of(const Problem& problem) {
  const int queries = problem.queries.rows;
  std::vector<std::vector<Sight>> sights(problem.packed ? queries : problem.batch * queries);
  const Slots<tile_rows> slots(problem);
  for (int64_t slot = 0; slot < slots.count(); ++slot) {
    const QueryTile tile = slots[slot];
    EXPECT_LE(tile.queries.count, tile_rows);
    for (int row = 0; row < tile.queries.count; ++row) {
      sights.at((problem.packed ? 0 : tile.batch * queries) + tile.queries.first + row)
          .emplace_back(tile.keys.first, tile.band.key_end(row));
    }
  }
  return sights;
}

Problem packed(const Offsets& offsets) {
  const RowLayout layout{.rows = rows, .offsets = offsets.data(), .offset_stride = 1};
  return {.queries = layout,
          .keys = layout,
          .packed = true,
          .batch = static_cast<int>(offsets.size()) - 1,
          .masking = {.right = 0, .top_left = true}};
}

template <class Visitor>
void for_each_offsets(int least, int most, const Visitor& visit) {
  const int choices = most - least + 1;
  for (int number = 0; number < choices * choices * choices * choices; ++number) {
    Offsets offsets{};
    int digits = number;
    for (int32_t& offset : offsets) {
      offset = least + digits % choices;
      digits /= choices;
    }
    visit(offsets);
  }
}

TEST(Slots, GiveEachDenseQueryOneTile) {
  for (int queries = 1; queries <= 3 * tile_rows; ++queries) {
    const auto sights = sights_of(
        {.queries = {queries}, .keys = {queries + 2}, .batch = 3, .masking = {.right = 0}});
    for (int row = 0; row < 3 * queries; ++row) {
      ASSERT_THAT(sights[row], testing::ElementsAre(Sight{0, row % queries + 3}));
    }
  }
}

TEST(Slots, GiveEachPackedRowOneTileAndNoKeysOutsideTheSequences) {
  for_each_offsets(0, rows, [](const Offsets& offsets) {
    if (!std::ranges::is_sorted(offsets)) return;
    std::vector<std::vector<Sight>> expected(rows, {Sight{0, 0}});
    for (size_t sequence = 0; sequence + 1 < offsets.size(); ++sequence) {
      const int first = offsets[sequence];
      for (int row = first; row < offsets[sequence + 1]; ++row) {
        expected[row] = {{first, row - first + 1}};
      }
    }
    ASSERT_EQ(sights_of(packed(offsets)), expected) << testing::PrintToString(offsets);
  });
}

TEST(Slots, StayInsideTheTensorsWhateverTheOffsets) {
  for_each_offsets(-2, rows + 2, [](const Offsets& offsets) {
    for (const auto& sights : sights_of(packed(offsets))) {
      for (const auto& [first, count] : sights) {
        ASSERT_TRUE(first >= 0 && first + count <= rows) << testing::PrintToString(offsets);
      }
    }
  });
}

}  // namespace
}  // namespace treadle::attention
