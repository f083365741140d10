// The index arithmetic of the GPU's normalisation kernels.
#include <gtest/gtest.h>

#include <vector>

#include "cuda/walk.h"
#include "norm/backward/crew.h"
#include "norm/cuda/team.h"

namespace treadle::norm {
namespace {

TEST(Team, GivesEachMemberOfEachRowOneThread) {
  constexpr uint32_t rows = 131;
  for (uint32_t wanted = 1; wanted <= Team::most_threads + 1; ++wanted) {
    const Team team(wanted);
    ASSERT_GE(team.size(), std::min(wanted, Team::most_threads));
    ASSERT_LE(team.block_threads(), Team::most_threads);
    ASSERT_EQ(team.block_threads() % Team::warp, 0);
    // Shuffles need a team to be an aligned part of a warp, and the barrier a whole block.
    ASSERT_TRUE(Team::warp % team.size() == 0 || team.size() == team.block_threads());

    uint32_t next = 0;
    for (uint32_t block = 0; block < team.blocks(rows); ++block) {
      for (uint32_t thread = 0; thread < team.block_threads(); ++thread, ++next) {
        ASSERT_EQ(team.row(block, thread), next / team.size());
        ASSERT_EQ(team.member(thread), next % team.size());
      }
    }
    ASSERT_GE(next, rows * team.size());
  }
}

std::vector<Offsets<operand_count>> starts_of(const Loops<operand_count>& loops) {
  const cuda::Walk<operand_count> walk(row_starts(loops), 1);
  std::vector<Offsets<operand_count>> starts(walk.packs());
  for (uint32_t row = 0; row < walk.packs(); ++row) starts[row] = walk.locate<1>(row, 0)[0];
  return starts;
}

TEST(RowStarts, SkipTheColumns) {
  using Starts = std::vector<Offsets<operand_count>>;
  Loops<operand_count> loops{.loop = {{{8, {1, 2, 3}}, {2, {10, -20, 0}}, {2, {100, 200, 300}}}}};
  EXPECT_EQ(starts_of(loops), (Starts{{0, 0, 0}}));
  loops.depth = 3;
  EXPECT_EQ(starts_of(loops), (Starts{{0, 0, 0}, {10, -20, 0}, {100, 200, 300}, {110, 180, 300}}));
}

TEST(Crew, HasRoomForEveryTeamsSums) {
  using backward::Crew;
  constexpr int multiprocessors = 132;
  for (const int64_t rows : {0, 1, 129, 5000, 1 << 30}) {
    int64_t before = 0;
    for (int64_t columns = 1; columns < 40000; ++columns) {
      const Team team = Crew::team_for(columns);
      const int64_t per_block = team.rows_per_block() * columns;
      const int64_t blocks = Crew::blocks(team, rows, multiprocessors, 32);
      const int64_t floats = Crew::workspace_floats(rows, columns, multiprocessors);
      ASSERT_EQ(blocks > 0, rows > 0);
      ASSERT_TRUE(team.rows_per_block() == 1 || per_block <= Crew::block_sums);
      ASSERT_LE(Crew::block_sums + blocks * per_block, floats);
      ASSERT_GE(floats, before);
      before = floats;
    }
  }
}

}  // namespace
}  // namespace treadle::norm
