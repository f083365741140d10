// The meanings that all of attention's kernels share.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "attention/options.h"

namespace treadle::attention {
namespace {

using testing::ElementsAre;

// The known answers that Random123 publishes for philox4x32 with 7 rounds.
TEST(Philox, GivesThePublishedAnswers) {
  EXPECT_THAT(Philox::encrypt({}, 0).at,
              ElementsAre(0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48));
  EXPECT_THAT(Philox::encrypt({{~0U, ~0U, ~0U, ~0U}}, ~uint64_t{0}).at,
              ElementsAre(0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662));
  EXPECT_THAT(
      Philox::encrypt({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}, 0x299f31d0a4093822).at,
      ElementsAre(0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a));
}

TEST(Dropout, GivesEachKeyItsOwnHalfOfALanesWords) {
  for (uint32_t key = 0; key < 200; ++key) {
    const PhiloxWords words = Philox::encrypt({{5, 4 * (key / 32) + key % 8 / 2, 3, 2}}, 77);
    const uint32_t draw = words.at[key % 32 / 8] >> (16 * (key % 2)) & 0xffff;
    EXPECT_TRUE(Dropout{.threshold = draw}.keeps(77, 2, 3, 5, key));
    EXPECT_FALSE(Dropout{.threshold = draw + 1}.keeps(77, 2, 3, 5, key));
  }
}

TEST(ReadFloat, WidensEveryFloat16) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const auto element = static_cast<uint16_t>(bits);
    const float value = read_float(&element, DType::float16, 0);
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    ASSERT_EQ(std::signbit(value), bits >= 1 << 15);
    if (exponent == 31) {
      ASSERT_TRUE(fraction == 0 ? std::isinf(value) : std::isnan(value));
    } else {
      ASSERT_EQ(std::abs(value), exponent == 0 ? std::ldexp(fraction, -24)
                                               : std::ldexp(1024 + fraction, exponent - 25));
    }
  }
}

TEST(BlockMask, TellsHowMuchOfEveryRectangleItShows) {
  const std::array<uint8_t, 9> blocks{1, 2, 0, 1, 1, 0, 0, 1, 0};
  const BlockMask mask{{.data = blocks.data(), .query_stride = 3, .key_stride = 1}, 2, 3};
  for (int corners = 0; corners < 6 * 6 * 9 * 9; ++corners) {
    const int top = corners % 6;
    const int bottom = corners / 6 % 6;
    const int left = corners / 36 % 9;
    const int right = corners / 36 / 9;
    if (top > bottom || left > right) continue;
    int shown = 0;
    for (int query = top; query <= bottom; ++query) {
      for (int key = left; key <= right; ++key)
        shown += blocks[query / 2 * 3 + key / 3] != 0 ? 1 : 0;
    }
    const Coverage coverage = mask.coverage(0, 0, top, bottom + 1, left, right + 1);
    ASSERT_EQ(coverage == Coverage::none, shown == 0);
    ASSERT_EQ(coverage == Coverage::all, shown == (bottom - top + 1) * (right - left + 1));
  }
}

struct SequenceTest : testing::Test {
  std::array<int32_t, 2> offsets{2, 9};
  int32_t q_length = 3;
  int32_t kv_length = 5;
  int32_t kv_start = 1;
  Problem problem{.queries = {10, offsets.data(), 1},
                  .keys = {10, offsets.data(), 1},
                  .packed = true,
                  .batch = 1,
                  .masking = {.right = 0},
                  .q_lengths = {&q_length, 0, true},
                  .kv_lengths = {&kv_length, 0, true},
                  .kv_starts = {&kv_start, 0, true}};

  void expect_empty(Fault fault) const {
    const Sequence sequence = problem.sequence(0);
    EXPECT_EQ(sequence.fault, fault);
    EXPECT_EQ(sequence.queries.count + sequence.keys.count + sequence.band.key_end(0), 0);
  }
};

TEST_F(SequenceTest, FollowsOffsetsAndLengths) {
  const Sequence sequence = problem.sequence(0);
  EXPECT_EQ(sequence.fault, Fault::none);
  EXPECT_THAT(sequence.queries, testing::FieldsAre(2, 3));
  EXPECT_THAT(sequence.keys, testing::FieldsAre(2, 5));
  EXPECT_EQ(sequence.padding, 4);
  EXPECT_EQ(sequence.diagonal, 2);
  EXPECT_EQ(sequence.band.key_begin(0), 1);
  EXPECT_EQ(sequence.band.key_end(0), 3);
}

TEST_F(SequenceTest, IsEmptyAfterABadValue) {
  for (int32_t* value : {&q_length, &kv_length, &kv_start}) {
    const int32_t good = *value;
    for (const int32_t bad : {INT32_MIN, -1, 8, INT32_MAX}) {
      *value = bad;
      expect_empty(Fault::bad_lengths);
    }
    *value = good;
  }
  problem.scores.most_keys = 4;
  expect_empty(Fault::short_mask);
  offsets[1] = 11;
  expect_empty(Fault::bad_offsets);
}

TEST_F(SequenceTest, HasItsOptionsRefusedByName) {
  EXPECT_STREQ(refuse_options_but(problem, {Option::q_lengths}), "does not take kv_lengths");
  EXPECT_EQ(refuse_options_but(problem, {Option::q_lengths, Option::kv_lengths, Option::kv_starts}),
            nullptr);
}

}  // namespace
}  // namespace treadle::attention
