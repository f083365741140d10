// How the GPU kernels of the Hadamard transform cut up large blocks, and how codes are rounded.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <set>
#include <vector>

#include "core/quantized.h"
#include "hadamard/cuda/plan.h"
#include "hadamard/quantizer.h"

namespace treadle::hadamard {
namespace {

constexpr int banks = 32;

// Calls `visit(order, segment)` for every block whose segments are at least `least`.
template <class Visitor>
void for_each_block(int least, const Visitor& visit) {
  for (int order = 1; order <= max_order; ++order) {
    for (int segment = least; order * segment <= max_block; segment *= 2) {
      SCOPED_TRACE(testing::Message() << order << " x " << segment);
      visit(order, segment);
    }
  }
}

TEST(PanelPlan, FitsAThreadBlockAndCoversEachElementOnce) {
  for_each_block(PanelPlan::pack_width, [](int order, int segment) {
    const PanelPlan plan(order, segment);
    const int block = order * segment;
    ASSERT_EQ(plan.rows * plan.columns(), block);
    ASSERT_EQ(plan.rows, order << plan.fold_bits);
    ASSERT_LE(plan.warps(), PanelPlan::most_warps);
    ASSERT_LE(plan.kept_strips(), plan.warps() * 2 * PanelPlan::strips_per_lane);

    std::vector<int> packs(plan.blocks() * block / PanelPlan::pack_width);
    for (int strip = 0; strip < plan.strips(); ++strip) {
      for (int column = 0; column < PanelPlan::panel_columns; column += PanelPlan::pack_width) {
        const int place = plan.place_in_block(strip, column);
        ASSERT_EQ(place / plan.columns(), strip / plan.panels());
        ++packs.at((plan.block_of(column) * block + place) / PanelPlan::pack_width);
      }
    }
    ASSERT_EQ(std::ranges::count(packs, 1), std::ssize(packs));
  });
}

TEST(PanelPlan, TheExchangeHasNoBankConflicts) {
  for (int segment = 128; segment <= 1024; segment *= 2) {
    const PanelPlan plan(28, segment);
    // Half a warp writes two floats each, and a quarter reads four.
    for (int column = 0; column < PanelPlan::panel_columns; column += 8) {
      std::set<int> touched;
      for (int lane = 0; lane < 16; ++lane) {
        const int start = plan.strip_start(lane / 4 * plan.panels());
        touched.insert((start + PanelPlan::place_in_strip(column + lane % 4 * 2)) % banks / 2);
      }
      EXPECT_EQ(touched.size(), 16);
    }
  }
  for (const int first : {0, 4, 64, 68}) {
    std::set<int> touched;
    for (int lane = 0; lane < 8; ++lane) {
      touched.insert(PanelPlan::place_in_strip(first + 8 * lane) % banks / 4);
    }
    EXPECT_EQ(touched.size(), 8);
  }
}

TEST(PanelPlan, ServesTheSizesOfModels) {
  EXPECT_LE(PanelPlan(1, 32768).shared_bytes(), 227 * 1024);
  EXPECT_LE(PanelPlan(172, 64).shared_bytes(), 227 * 1024);
  EXPECT_LE(PanelPlan(1, 16384).shared_bytes(), 99 * 1024);
  EXPECT_LE(PanelPlan(28, 512).shared_bytes(), 99 * 1024);
}

TEST(BufferPlan, GivesEachBlockATeamAndEachRowGroupAThread) {
  for_each_block(1, [](int order, int segment) {
    const BufferPlan plan({.block = order * segment, .base = {.order = order}});
    ASSERT_TRUE(std::has_single_bit(static_cast<unsigned>(plan.threads)));
    ASSERT_LE(plan.threads, BufferPlan::most_threads);
    ASSERT_EQ(plan.team() * plan.blocks, plan.threads);
    ASSERT_GE(plan.threads * BufferPlan::row_group, plan.padded_order());
    ASSERT_GE(plan.floats, plan.blocks * order * segment);
    ASSERT_EQ(plan.floats % std::max(segment, BufferPlan::run), 0);
  });
}

TEST(BufferPlan, PlacesAreLinearAndStayInTheirRowOfBanks) {
  for (int element = 0; element < max_block; ++element) {
    const int lowest = element & -element;
    const int place = BufferPlan::place(element);
    ASSERT_EQ(place, BufferPlan::place(lowest) ^ BufferPlan::place(element - lowest));
    ASSERT_EQ(place / banks, element / banks);
    ASSERT_EQ(place % 4, element % 4);
  }
  std::set<int> touched;
  for (int lane = 0; lane < banks; ++lane) {
    touched.insert(BufferPlan::place(lane / 4 * 64 + lane % 4) % banks);
  }
  EXPECT_EQ(touched.size(), banks);
}

TEST(HadamardCodes, E4m3RoundsToNearestAndTiesToEven) {
  for (const uint32_t sign : {0U, 0x80U}) {
    for (uint32_t code = sign; code < sign + 0x7e; ++code) {
      const float low = decode_e4m3(code);
      const float high = decode_e4m3(code + 1);
      const float tie = (low + high) / 2;
      EXPECT_EQ(nearest_e4m3(low), code);
      EXPECT_EQ(nearest_e4m3(std::nextafter(tie, low)), code);
      EXPECT_EQ(nearest_e4m3(tie), code + code % 2);
      EXPECT_EQ(nearest_e4m3(std::nextafter(tie, high)), code + 1);
    }
  }
  EXPECT_EQ(nearest_e4m3(448.01F), 0x7e);
}

}  // namespace
}  // namespace treadle::hadamard
