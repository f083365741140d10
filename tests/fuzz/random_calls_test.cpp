// The fuzzer's trial on seeded random bytes, which needs neither clang nor a GPU.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "core/context.h"
#include "trial.h"

namespace treadle::fuzz {

void PrintTo(const Recipe& recipe, std::ostream* out) { *out << recipe.name; }

namespace {

class RandomCalls : public ::testing::TestWithParam<Recipe> {
 protected:
  // Repeating the tests with --gtest_shuffle gives them new bytes each time.
  static std::map<Outcome, int> count_outcomes(int calls, treadle_context* context) {
    std::mt19937_64 random(
        ::testing::GTEST_FLAG(shuffle) ? ::testing::UnitTest::GetInstance()->random_seed() : 0);
    std::map<Outcome, int> counts;
    std::vector<uint64_t> words(64);
    const std::span bytes(reinterpret_cast<const uint8_t*>(words.data()), 8 * words.size());
    for (int call = 0; call < calls; ++call) {
      for (uint64_t& word : words) word = random();
      ++counts[try_call(GetParam(), bytes, context, context->device().id)];
    }
    return counts;
  }
};
INSTANTIATE_TEST_SUITE_P(Operations, RandomCalls, ::testing::ValuesIn(recipes()),
                         ::testing::PrintToStringParamName());

TEST_P(RandomCalls, AreRunOrRefusedOnTheCpu) {
  constexpr int calls = 200;
  auto counts = count_outcomes(calls, cpu_context(/*has_threads=*/true));
  EXPECT_GT(counts[Outcome::written], calls / 5);
  EXPECT_GT(counts[Outcome::refused], calls / 20);
}

#ifdef TREADLE_WITH_CUDA

Device gpu(int capability, int multiprocessors, int shared_kib, bool has_cublaslt) {
  return {.id = {TREADLE_CUDA, 0},
          .compute_capability = capability,
          .code_version = capability,
          .multiprocessors = multiprocessors,
          .shared_bytes_per_sm = shared_kib << 10,
          .l2_bytes = 40 << 20,
          .has_cublaslt = has_cublaslt};
}

// Planning needs only a description of the device.
TEST_P(RandomCalls, ArePlannedOrRefusedOnGpus) {
  constexpr int calls = 200;
  for (const Device& device :
       {gpu(90, 132, 228, true), gpu(80, 108, 164, false), gpu(75, 40, 64, true)}) {
    treadle_context context(device);
    EXPECT_GT(count_outcomes(calls, &context)[Outcome::planned], calls / 10);
  }
}

#endif

}  // namespace
}  // namespace treadle::fuzz
