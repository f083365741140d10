#include <gmock/gmock.h>

#include <algorithm>
#include <bitset>
#include <random>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/overlap.h"

namespace treadle {
namespace {

// No element is read, so views may reach far beyond this.
alignas(4) std::array<std::byte, 1024> memory;

Tensor view(int64_t start, const std::vector<int64_t>& shape, const std::vector<int64_t>& stride,
            DType dtype = DType::float16) {
  Tensor tensor{.name = "x", .dtype = dtype, .rank = static_cast<int>(shape.size())};
  tensor.data = memory.data() + memory.size() / 2 + start * size_of(dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = shape[axis];
    tensor.stride[axis] = shape[axis] > 1 ? stride[axis] : 0;
  }
  return tensor;
}

Tensor random_view(std::mt19937& random) {
  const auto between = [&](int low, int high) {
    return low + static_cast<int64_t>(random() % (high - low + 1));
  };
  std::vector<int64_t> shape(between(0, 4));
  std::vector<int64_t> stride(shape.size());
  std::ranges::generate(shape, [&] { return between(0, 20) == 0 ? 0 : between(1, 4); });
  std::ranges::generate(stride, [&] { return between(-10, 10); });
  return view(between(-6, 6), shape, stride, between(0, 1) == 0 ? DType::float16 : DType::float32);
}

// The bytes of `memory` that some element holds.
auto bytes_of(const Tensor& tensor) {
  std::bitset<sizeof(memory)> bytes;
  for (int64_t element = 0; element < tensor.elements(); ++element) {
    int64_t at = tensor.data - memory.data();
    int64_t rest = element;
    for (int axis = 0; axis < tensor.rank; rest /= tensor.shape[axis++]) {
      at += rest % tensor.shape[axis] * tensor.stride[axis] * size_of(tensor.dtype);
    }
    for (int byte = 0; byte < size_of(tensor.dtype); ++byte) bytes.set(at + byte);
  }
  return bytes;
}

TEST(Overlap, AgreesWithBruteForce) {
  constexpr int trials = 20'000;
  std::mt19937 random(1);  // NOLINT(cert-msc*,bugprone-random-generator-seed): repeatable
  int shared_count = 0;
  int repeated_count = 0;
  for (int trial = 0; trial < trials; ++trial) {
    const Tensor first = random_view(random);
    const Tensor second = random_view(random);
    const auto bytes = bytes_of(first);
    const bool shared = (bytes & bytes_of(second)).any();
    const bool repeated = std::cmp_less(bytes.count(), first.elements() * size_of(first.dtype));
    ASSERT_EQ(overlaps(first, second), shared) << "trial " << trial;
    ASSERT_EQ(overlaps_itself(first), repeated) << "trial " << trial;
    shared_count += shared ? 1 : 0;
    repeated_count += repeated ? 1 : 0;
  }
  for (const int count : {shared_count, repeated_count}) {
    EXPECT_GT(count, trials / 10);
    EXPECT_LT(count, trials - trials / 10);
  }
}

TEST(Overlap, SeesThatTheThirdsOfAHugeFusedProjectionAreApart) {
  const auto third = [](int64_t start) {
    return view(start, {4096, 1 << 20, 32, 64}, {int64_t{6144} << 20, 6144, 192, 1});
  };
  EXPECT_FALSE(overlaps(third(0), third(64)));
  EXPECT_FALSE(overlaps(third(128), third(0)));
  EXPECT_TRUE(overlaps(third(0), third(63)));
  EXPECT_TRUE(overlaps(third(0), third(129)));
  EXPECT_FALSE(overlaps_itself(third(0)));
}

TEST(Overlap, TellsTheSameViewFromTheSameMemory) {
  EXPECT_TRUE(is_same_view(view(0, {1, 4}, {4, 1}), view(0, {1, 4}, {99, 1})));
  EXPECT_FALSE(is_same_view(view(0, {4, 4}, {4, 1}), view(0, {4, 4}, {1, 4})));
  EXPECT_FALSE(is_same_view(view(0, {4}, {1}), view(0, {4}, {1}, DType::bfloat16)));
}

TEST(Overlap, IsRefusedByName) {
  Tensor out = view(0, {2, 4}, {4, 1});
  out.name = "out";
  const Tensor absent;
  const Tensor beside = view(8, {4}, {1});
  const Tensor inside = view(7, {4}, {1});
  EXPECT_NO_THROW(require_no_overlap(out, {&absent, &beside}));
  EXPECT_THAT(
      [&] {
        require_no_overlap(out, {&beside, &inside});
      },
      testing::ThrowsMessage<Error>(testing::MatchesRegex(
          "out overlaps x: their shapes are .* and .*, and they start [0-9]+ bytes apart")));
  out.stride[0] = 3;
  EXPECT_THAT([&] { require_no_overlap(out, {}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("its strides are [3, 1]")));
}

}  // namespace
}  // namespace treadle
