// The vector vocabulary of every instruction set that this CPU runs.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <vector>

#include "cpu/device.h"
#include "cpu/kernel_rows.h"
#include "probe.h"

namespace treadle::test {

// clang-format off
namespace avx512 { extern const Probe probe; }
namespace avx2 { extern const Probe probe; }
namespace neon { extern const Probe probe; }
namespace baseline { extern const Probe probe; }
// clang-format on

namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float nan = std::numeric_limits<float>::quiet_NaN();

struct Format {
  DType dtype;
  int fraction_bits;

  int infinity_bits() const { return 0x7fff >> fraction_bits << fraction_bits; }

  // Of bits without a sign. Infinity's read as the next power of two.
  double value(int bits) const {
    const int one = 1 << fraction_bits;
    const int exponent = bits >> fraction_bits;
    const int bias = 0x3fff >> fraction_bits;
    const int digits = bits % one + (exponent > 0 ? one : 0);
    return std::ldexp(digits, std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr Format formats[] = {{DType::float16, 10}, {DType::bfloat16, 7}};

class Vectors : public testing::TestWithParam<const Probe*> {
 protected:
  void SetUp() override {
    if (const char* reason = cpu::describe_device(1).refuse(probe().target)) GTEST_SKIP() << reason;
  }

  static const Probe& probe() { return *GetParam(); }
};

// `base_bits` is log2 of the function's base.
void expect_exponential(void (*function)(float*, int64_t), double base_bits) {
  constexpr int count = 1 << 18;
  std::vector<float> x(count);
  for (int at = 0; at < count; ++at) {
    x[at] = static_cast<float>((-125.9 + 253.3 * at / count) / base_bits);
  }
  std::vector<float> y = x;
  function(y.data(), count);
  for (int at = 0; at < count; ++at) {
    ASSERT_NEAR(y[at] / std::exp2(x[at] * base_bits), 1, 3e-7) << x[at];
  }

  std::vector<float> edges{nan, 0, -0.0F, -infinity, -1e30F, -200, 200, infinity};
  edges.resize(16);
  function(edges.data(), std::ssize(edges));
  EXPECT_TRUE(std::isnan(edges[0]));
  EXPECT_EQ(std::vector(&edges[1], &edges[8]),
            (std::vector<float>{1, 1, 0, 0, 0, infinity, infinity}));
}

TEST_P(Vectors, Exp) { expect_exponential(probe().exp, std::numbers::log2e); }

TEST_P(Vectors, Exp2) { expect_exponential(probe().exp2, 1); }

TEST_P(Vectors, Tanh) {
  std::vector<float> x{nan, 0, infinity, -infinity, 1e30F, 1e-30F};
  for (int at = 0; x.size() < 1 << 16; ++at) {
    x.push_back(std::exp2(static_cast<float>(at) / 2048 - 24) * (at % 2 == 0 ? 1.0F : -1.0F));
  }
  std::vector<float> y = x;
  probe().tanh(y.data(), std::ssize(y));
  EXPECT_TRUE(std::isnan(y[0]));
  for (size_t at = 1; at < x.size(); ++at) {
    const double exact = std::tanh(double{x[at]});
    ASSERT_NEAR(y[at], exact, 1e-6 * std::abs(exact)) << x[at];
  }
}

TEST_P(Vectors, TransposesAndAddsRows) {
  const int lanes = probe().lanes;
  std::vector<float> transposed(static_cast<size_t>(lanes) * lanes);
  std::iota(transposed.begin(), transposed.end(), 0.0F);
  std::vector<float> sums = transposed;
  probe().transpose(transposed.data());
  probe().reduce_add_each(sums.data());
  for (int row = 0; row < lanes; ++row) {
    int sum = 0;
    for (int column = 0; column < lanes; ++column) {
      EXPECT_EQ(transposed[column * lanes + row], row * lanes + column);
      sum += row * lanes + column;
    }
    EXPECT_EQ(sums[row], sum);
  }
}

TEST_P(Vectors, WidensEveryValue) {
  std::vector<uint16_t> halves(1 << 16);
  std::iota(halves.begin(), halves.end(), 0);
  std::vector<float> floats(halves.size());
  for (const Format& format : formats) {
    probe().read_floats(format.dtype, halves.data(), 1, std::ssize(halves), floats.data());
    for (const uint16_t bits : halves) {
      const int magnitude = bits & 0x7fff;
      ASSERT_EQ(std::isnan(floats[bits]), magnitude > format.infinity_bits()) << bits;
      if (magnitude > format.infinity_bits()) continue;
      ASSERT_EQ(std::signbit(floats[bits]), bits != magnitude) << bits;
      ASSERT_EQ(std::abs(floats[bits]),
                magnitude == format.infinity_bits() ? infinity : format.value(magnitude));
    }
  }
}

TEST_P(Vectors, RoundsToNearestWithTiesToEven) {
  for (const Format& format : formats) {
    for (int bits = 0; bits < format.infinity_bits(); ++bits) {
      const auto tie = static_cast<float>((format.value(bits) + format.value(bits + 1)) / 2);
      const float floats[] = {std::nextafter(tie, 0.0F), std::nextafter(tie, infinity), tie, -tie};
      uint16_t halves[4];
      probe().write_floats(format.dtype, halves, 1, 4, floats);
      const int even = bits + bits % 2;
      ASSERT_EQ(std::vector<int>(halves, halves + 4),
                (std::vector<int>{bits, bits + 1, even, even | 0x8000}));
    }

    // The NaN's payload lies wholly in the bits that are dropped.
    const float floats[] = {infinity, std::bit_cast<float>(0x7f800001U)};
    uint16_t halves[2];
    probe().write_floats(format.dtype, halves, 1, 2, floats);
    EXPECT_EQ(halves[0], format.infinity_bits());
    EXPECT_GT(halves[1] & 0x7fff, format.infinity_bits());
  }
}

TEST_P(Vectors, PartialAndStridedRunsTouchOnlyTheirElements) {
  constexpr int room = 256;
  constexpr int first = room / 2;
  for (const int stride : {1, 3, -2}) {
    for (int count = 0; count <= 2 * probe().lanes + 1; ++count) {
      std::vector<float> floats(room, -1);
      std::iota(floats.begin(), floats.begin() + count, 1.0F);
      std::vector<float> memory(room, -2);
      std::vector<float> wanted = memory;
      for (int at = 0; at < count; ++at) wanted[first + at * stride] = floats[at];
      probe().write_floats(DType::float32, &memory[first], stride, count, floats.data());
      EXPECT_EQ(memory, wanted);

      std::vector<float> read(room, -1);
      probe().read_floats(DType::float32, &memory[first], stride, count, read.data());
      EXPECT_EQ(read, floats);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Vectors, testing::Values(TREADLE_CPU_ROWS(probe)),
                         [](const auto& test) { return test.param->name; });

}  // namespace
}  // namespace treadle::test
