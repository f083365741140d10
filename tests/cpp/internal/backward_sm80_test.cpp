#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "attention/backward/kernels.h"
#include "attention/backward/sm80/plan.h"

namespace treadle::attention::backward::sm80 {
namespace {

constexpr int key_rows = 3;
constexpr int query_rows = 2;
constexpr int group_size = 2;

// One sequence with padding after its keys, under every kind of band.
template <class Visitor>
void for_each_sequence(const Visitor& visit) {
  constexpr std::array<int64_t, 4> sides{0, 1, 4, Masking::open};
  int32_t length = 0;
  int32_t start = 0;
  attention::Problem problem{.keys = {10},
                             .batch = 1,
                             .kv_lengths = {.data = &length, .given = true},
                             .kv_starts = {.data = &start, .given = true}};
  for (const int queries : {0, 1, 5, 12}) {
    problem.queries.rows = queries;
    for (length = 0; length <= problem.keys.rows; ++length) {
      for (start = 0; start <= 4; start += 2) {
        for (size_t sides_at = 0; sides_at < sides.size() * sides.size(); ++sides_at) {
          for (const int shift : {-7, -1, 0, 3}) {
            problem.masking = {sides[sides_at / sides.size()], sides[sides_at % sides.size()],
                               shift};
            ASSERT_NO_FATAL_FAILURE(visit(problem));
          }
        }
      }
    }
  }
}

std::set<int> range(int begin, int end) {
  std::set<int> numbers;
  for (int number = begin; number < end; ++number) numbers.insert(number);
  return numbers;
}

TEST(KeySlots, NameJustTheRowsThatHaveVisibleScores) {
  for_each_sequence([](const attention::Problem& problem) {
    const Sequence sequence = problem.sequence(0);
    const KeySlots<key_rows> slots(problem);
    for (int slot = 0; slot < slots.count(); ++slot) {
      std::set<int> queries;
      std::set<int> keys;
      for (int query = 0; query < sequence.queries.count; ++query) {
        for (int key = sequence.band.key_begin(query); key < sequence.band.key_end(query); ++key) {
          if (key / key_rows != slot) continue;
          queries.insert(query);
          keys.insert(key);
        }
      }
      const KeyTile tile = slots[slot];
      ASSERT_EQ(range(tile.query_begin, tile.query_end), queries);
      ASSERT_EQ(range(tile.key_begin, tile.key_end), keys);
    }
  });
}

TEST(KeySlots, HoldEachRowOfAPackedBatchOnce) {
  constexpr std::array<int32_t, 5> query_offsets{0, 2, 2, 3, 6};
  constexpr std::array<int32_t, 5> key_offsets{1, 5, 7, 7, 14};
  const attention::Problem problem{.queries = {6, query_offsets.data(), 1},
                                   .keys = {16, key_offsets.data(), 1},
                                   .packed = true,
                                   .batch = 4};
  const KeySlots<key_rows> slots(problem);
  std::vector<int> queries_of_row;
  for (int slot = 0; slot < slots.count(); ++slot) {
    const KeyTile tile = slots[slot];
    if (tile.keys.count == 0) continue;
    ASSERT_EQ(tile.keys.first, std::ssize(queries_of_row));
    queries_of_row.insert(queries_of_row.end(), tile.keys.count, tile.query_end);
  }
  EXPECT_THAT(queries_of_row, testing::ElementsAre(0, 2, 2, 2, 2, 0, 0, 3, 3, 3, 3, 3, 3, 3, 0, 0));
}

TEST(Sm80BackwardSteps, CoverTheQueriesOfEachHeadOnce) {
  for_each_sequence([](const attention::Problem& problem) {
    const KeySlots<key_rows> slots(problem);
    for (int slot = 0; slot < slots.count(); ++slot) {
      const KeyTile tile = slots[slot];
      std::set<std::pair<int, int>> wanted;
      for (const int query : range(tile.query_begin, tile.query_end)) {
        for (const int member : range(0, group_size)) {
          wanted.emplace(query - query % query_rows, member);
        }
      }
      const Steps steps = Steps::of(tile, query_rows, group_size);
      for (const int number : range(steps.begin, steps.end)) {
        const Step step = steps.at(number, cuda::Divisor(group_size));
        ASSERT_EQ(wanted.erase({step.query, step.member}), 1U);
      }
      ASSERT_TRUE(wanted.empty());
    }
  });
}

// What relay.cuh relies on: a step that any earlier tile takes is one of the previous tile's too.
TEST(Sm80BackwardSteps, AreSharedWithThePreviousTileFromFirstSharedOn) {
  for_each_sequence([](const attention::Problem& problem) {
    const KeySlots<key_rows> slots(problem);
    std::map<int, int> last_taker;
    for (int slot = 0; slot < slots.count(); ++slot) {
      const Steps steps = Steps::of(slots[slot], query_rows, group_size);
      for (const int number : range(steps.begin, steps.end)) {
        ASSERT_EQ(last_taker.contains(number), number >= steps.first_shared);
        ASSERT_TRUE(!last_taker.contains(number) || last_taker[number] == slot - 1);
        last_taker[number] = slot;
      }
    }
  });
}

#ifdef TREADLE_WITH_CUDA

Problem dense(int head_dim, DType dtype = DType::float16) {
  const View rows{.row_stride = head_dim, .channel_stride = 1};
  return {.forward = {.dtype = dtype,
                      .q = rows,
                      .k = rows,
                      .v = rows,
                      .out = rows,
                      .queries = {100},
                      .keys = {100},
                      .batch = 1,
                      .heads = 1,
                      .kv_heads = 1,
                      .head_dim = head_dim,
                      .value_dim = head_dim},
          .d_out = rows,
          .dq = rows,
          .dk = rows,
          .dv = rows};
}

std::string chosen(const Problem& problem, int version = 80) {
  const Device device{
      .id = {TREADLE_CUDA, 0}, .compute_capability = version, .code_version = version};
  return select_kernel(kernels(), problem, device, nullptr).name;
}

TEST(Sm80BackwardDispatch, TakesTheSmallestKernelThatServes) {
  EXPECT_EQ(chosen(dense(40)), "sm80_d64");
  EXPECT_EQ(chosen(dense(96)), "sm80_d128");
  EXPECT_EQ(chosen(dense(256, DType::bfloat16)), "sm80_d256");
  EXPECT_EQ(chosen(dense(59)), "sm80_d64_general");
  EXPECT_EQ(chosen(dense(264)), "cuda_tiled");
  EXPECT_EQ(chosen(dense(64, DType::float32)), "cuda_tiled");
  EXPECT_EQ(chosen(dense(64), 75), "cuda_tiled");

  Problem of_a_sum = dense(128);
  of_a_sum.d_out = {};
  EXPECT_EQ(chosen(of_a_sum), "sm80_d128_general");
}

TEST(Sm80BackwardJobs, CoverEveryTileOnceAndAfterThePrevious) {
  Problem problem = dense(64);
  problem.deterministic = true;
  int& heads = problem.forward.kv_heads;
  for (heads = 1; heads <= 7; ++heads) {
    for (unsigned slots = 1; slots <= 5; ++slots) {
      for (const int resident : {1, 4, 100}) {
        const Jobs jobs(problem, slots, resident);
        std::set<int> places;
        for (unsigned index = 0; index < jobs.count(); ++index) {
          const Job job = jobs[index];
          const auto place = static_cast<int>(jobs.place(job));
          ASSERT_LT(job.slot, slots);
          ASSERT_TRUE(job.slot == 0 || places.contains(place - 1));
          ASSERT_TRUE(places.insert(place).second);
        }
        ASSERT_EQ(places, range(0, static_cast<int>(slots) * heads));
      }
    }
  }
}

#endif

}  // namespace
}  // namespace treadle::attention::backward::sm80
