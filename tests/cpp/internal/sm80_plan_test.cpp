#ifdef TREADLE_WITH_CUDA

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "attention/kernels.h"
#include "attention/sm80/plan.h"

namespace treadle::attention::sm80 {
namespace {

Problem dense(int head_dim, int value_dim, DType dtype = DType::float16) {
  const View keys{.row_stride = head_dim, .channel_stride = 1};
  const View values{.row_stride = value_dim, .channel_stride = 1};
  return {.dtype = dtype,
          .q = keys,
          .k = keys,
          .v = values,
          .out = values,
          .queries = {100},
          .keys = {100},
          .batch = 1,
          .heads = 1,
          .kv_heads = 1,
          .head_dim = head_dim,
          .value_dim = value_dim};
}

std::string chosen(const Problem& problem, int compute_capability = 80, int code_version = 80) {
  const Device device{.id = {TREADLE_CUDA, 0},
                      .compute_capability = compute_capability,
                      .code_version = code_version};
  return select_kernel(kernels(), problem, device, nullptr).name;
}

TEST(Sm80Dispatch, ServesEveryPairOfHeadSizes) {
  for (int head_dim = 1; head_dim <= max_head_dim; ++head_dim) {
    for (const int value_dim : {1, head_dim, max_head_dim}) {
      ASSERT_THAT(chosen(dense(head_dim, value_dim)), testing::StartsWith("sm80_"));
    }
  }
}

TEST(Sm80Dispatch, TakesTheSmallestKernelThatFits) {
  EXPECT_EQ(chosen(dense(40, 40)), "sm80_d64");
  EXPECT_EQ(chosen(dense(80, 80)), "sm80_d96");
  EXPECT_EQ(chosen(dense(160, 160)), "sm80_d192");
  EXPECT_EQ(chosen(dense(192, 128)), "sm80_d192_v128");
  EXPECT_EQ(chosen(dense(59, 59)), "sm80_d64_general");
  EXPECT_EQ(chosen(dense(64, 512)), "sm80_d512_general");
}

TEST(Sm80Dispatch, LeavesWhatChunksCannotCopyToTheGeneralKernels) {
  for (const int64_t row_stride : {int64_t{68}, int64_t{1} << 31}) {
    Problem problem = dense(64, 64);
    problem.v.row_stride = row_stride;
    EXPECT_EQ(chosen(problem), "sm80_d64_general");
  }
}

TEST(Sm80Dispatch, FollowsTheCodeThatTheDeviceRuns) {
  for (const int compute_capability : {75, 86, 120}) {
    EXPECT_EQ(chosen(dense(128, 128), compute_capability, 75), "sm80_d128");
    EXPECT_EQ(chosen(dense(111, 111), compute_capability, 75), "sm80_d128_general");
    EXPECT_EQ(chosen(dense(136, 136), compute_capability, 75), "cuda_tiled");
    EXPECT_EQ(chosen(dense(64, 64, DType::bfloat16), compute_capability, 75), "cuda_tiled");
  }
  EXPECT_EQ(chosen(dense(256, 256, DType::bfloat16), 120, 80), "sm80_d256");
}

void expect_each_job_once(const Problem& problem, unsigned slots, unsigned slabs, int resident) {
  const Jobs jobs(problem, slots, static_cast<int>(slabs), resident);
  std::set<std::tuple<unsigned, unsigned, unsigned>> seen;
  for (unsigned index = 0; index < jobs.count(); ++index) {
    const Job job = jobs[index];
    ASSERT_TRUE(job.slot < slots && job.slab < slabs && std::cmp_less(job.head, problem.heads));
    ASSERT_TRUE(seen.emplace(job.slot, job.head, job.slab).second);
    // A head's later queries, which may see more keys, have begun.
    ASSERT_TRUE(job.slot + 1 == slots || seen.contains({job.slot + 1, job.head, job.slab}));
  }
  ASSERT_EQ(seen.size(), size_t{slots} * slabs * problem.heads);
}

TEST(Sm80Jobs, CoverEveryTileOnceAndLongestFirst) {
  Problem problem = dense(64, 64);
  for (const int64_t right : {int64_t{0}, Masking::open}) {
    problem.masking.right = right;
    for (problem.heads = 1; problem.heads <= 7; ++problem.heads) {
      for (unsigned slots = 1; slots <= 9; ++slots) {
        for (const int resident : {1, 4, 100}) {
          expect_each_job_once(problem, slots, 1, resident);
          expect_each_job_once(problem, slots, 2, resident);
        }
      }
    }
  }
}

}  // namespace
}  // namespace treadle::attention::sm80

#endif
