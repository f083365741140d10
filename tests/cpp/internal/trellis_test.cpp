#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "quantized/trellis/plan.h"
#include "quantized/trellis/states.h"

namespace treadle::quantized::trellis {
namespace {

constexpr int lanes = 32;

template <class Rate>
void expect_the_formats_states(int half_bits) {
  std::mt19937 random(half_bits);
  std::vector<uint16_t> tile(exl3::tile_bytes(half_bits) / 2);
  const auto word_at = [&](uint32_t offset) {
    return tile.at(offset / 2) | uint32_t{tile.at(offset / 2 + 1)} << 16;
  };
  for (int round = 0; round < 8; ++round) {
    std::ranges::generate(tile, [&] { return static_cast<uint16_t>(random()); });
    for (int t = 0; t < exl3::tile_values; ++t) {
      const Half half = Rate(half_bits, t / lane_states).read(word_at).at(t % lane_states);
      ASSERT_EQ(half.is_upper ? half.word >> 16 : half.word & 0xffffU,
                exl3::state(tile.data(), half_bits, t))
          << "state " << t << " at " << half_bits << " half bits";
    }
  }
}

TEST(TrellisStates, AreThoseOfTheFormat) {
  for (int half_bits = 0; half_bits <= 16; ++half_bits) {
    if (exl3::is_rate(half_bits)) expect_the_formats_states<AnyRate>(half_bits);
  }
  expect_the_formats_states<FourBits>(four_bits);
}

TEST(TrellisInputs, LieWhereTheirWeightsExpectThem) {
  for (int tile = 0; tile < run_tiles; ++tile) {
    for (int lane = 0; lane < lanes; ++lane) {
      const int index = (tile / 2 * 4 + lane % 4) * 2 + tile % 2;
      EXPECT_EQ(RotatedRun::first_input(index),
                tile * exl3::tile_side + exl3::row_of(lane * lane_states));
    }
  }
}

Device gpu(int multiprocessors, int shared_kilobytes) {
  return {.id = {TREADLE_CUDA, 0},
          .compute_capability = 80,
          .code_version = 80,
          .multiprocessors = multiprocessors,
          .shared_bytes_per_sm = shared_kilobytes * 1024};
}

Problem product(int64_t rows, int64_t columns, int64_t depth, int half_bits, bool is_gated) {
  const Weight weight{
      .format = Format::exl3, .columns = columns, .depth = depth, .half_bits = half_bits};
  return {.rows = rows,
          .columns = columns,
          .depth = depth,
          .x = {.dtype = DType::bfloat16, .row_stride = depth, .column_stride = 1},
          .weight = weight,
          .up = weight,
          .is_gated = is_gated};
}

void expect_a_sound_plan(const Problem& problem, const Device& device) {
  ASSERT_EQ(refuse_few_rows(problem, device), nullptr);
  const Plan plan(problem, device);
  ASSERT_GT(plan.warps, 0);
  EXPECT_LE(plan.warps, most_warps(plan.groups()));
  EXPECT_LE(plan.shared_bytes(), shared_bytes_limit(device.shared_bytes_per_sm));
  EXPECT_LE(plan.sums_offset(plan.projections, 0, 0) * sizeof(float),
            few_rows_workspace(problem, device));

  // No block is idle, no two have one share, and together they have everything.
  std::set<std::tuple<int, int, int, int>> seen;
  int64_t covered = 0;
  for (int block = 0; block < plan.blocks(); ++block) {
    const auto [row, projection, slice, column] = plan.share(block);
    ASSERT_TRUE(seen.emplace(row, projection, slice, column).second);
    const int64_t rows = std::min(plan.rows - row, plan.groups() * group_rows);
    const int runs = std::min(plan.runs - slice * plan.slice_runs, plan.slice_runs);
    const int columns = std::min(plan.padded_columns - column, plan.warps * warp_columns);
    ASSERT_TRUE(rows > 0 && runs > 0 && columns > 0 && projection < plan.projections);
    covered += rows * runs * columns;
  }
  EXPECT_EQ(covered, problem.rows * plan.projections * plan.runs * plan.padded_columns);
}

int64_t some_size(std::mt19937& random) {
  const auto bits = 1 + random() % 16;
  return static_cast<int64_t>(1 + random() % (1U << bits));
}

TEST(TrellisPlan, CoversEveryProductWithinItsMemory) {
  std::mt19937 random(1);
  for (const Device& device : {gpu(132, 228), gpu(108, 164), gpu(20, 100)}) {
    for (int round = 0; round < 200; ++round) {
      const int64_t columns = some_size(random);
      const int64_t depth = some_size(random);
      expect_a_sound_plan(product(1 + round % most_rows, columns, depth,
                                  round % 3 == 0 ? four_bits : 5, round % 5 < 2),
                          device);
    }
  }
}

TEST(TrellisPlan, FillsOneWaveWithALayer) {
  const Device device = gpu(132, 228);
  for (const auto& [columns, depth] : {std::pair{4096, 4096}, {28672, 4096}, {4096, 14336}}) {
    for (const int rows : {1, band_rows}) {
      const Plan plan(product(rows, columns, depth, four_bits, false), device);
      EXPECT_LE(plan.blocks(), device.multiprocessors);
      EXPECT_GE(plan.blocks(), device.multiprocessors * 5 / 6);
    }
  }
}

}  // namespace
}  // namespace treadle::quantized::trellis
