#include <gmock/gmock.h>

#include <limits>

#include "core/error.h"
#include "core/tensor.h"

namespace treadle {
namespace {

using Sizes = std::array<int64_t, max_rank>;

class TensorReading : public testing::Test {
 protected:
  Tensor read(bool planning = false) const {
    return TensorReader(device, planning).required(&source, "x");
  }

  void expect_refusal(const char* words, treadle_status status = TREADLE_INVALID_VALUE) const {
    EXPECT_THAT([this] { read(); },
                testing::Throws<Error>(
                    testing::AllOf(testing::Property(&Error::status, status),
                                   testing::Property(&Error::what, testing::HasSubstr(words)))));
  }

  Device device;
  std::array<float, 8> memory{};
  Sizes shape{2, 1, 3};
  Sizes strides{-3, 99, 1};
  treadle_tensor source{memory.data(), device.id, 3, {TREADLE_FLOAT, 32, 1}, shape.data()};
};

TEST_F(TensorReading, GivesDenseStridesWhereThereAreNone) {
  EXPECT_EQ(read().stride, (Sizes{3, 0, 1}));
  EXPECT_EQ(read().elements(), 6);
}

TEST_F(TensorReading, KeepsStridesButThoseOfSingleEntries) {
  source.strides = strides.data();
  source.byte_offset = 12;
  EXPECT_EQ(read().stride, (Sizes{-3, 0, 1}));
  EXPECT_EQ(static_cast<void*>(read().data), &memory[3]);
}

TEST_F(TensorReading, TakesAScalarWithNoShape) {
  source.ndim = 0;
  source.shape = nullptr;
  EXPECT_EQ(read().elements(), 1);
}

TEST_F(TensorReading, NeedsDataOnlyToRunOnElements) {
  source.data = nullptr;
  expect_refusal("x has null data");
  EXPECT_TRUE(read(/*planning=*/true));
  shape[1] = 0;
  EXPECT_EQ(read().elements(), 0);
}

TEST_F(TensorReading, StandsInForNullDataWithAnAlignedAddress) {
  source.data = nullptr;
  const auto address = reinterpret_cast<uintptr_t>(read(/*planning=*/true).data);
  EXPECT_NE(address, 0);
  EXPECT_EQ(address % 256, 0);
}

TEST_F(TensorReading, TellsAbsentFromRequired) {
  const TensorReader reader(device, false);
  EXPECT_FALSE(reader.optional(nullptr, "bias"));
  EXPECT_THAT([&] { reader.required(nullptr, "q"); },
              testing::ThrowsMessage<Error>("q is required"));
}

TEST_F(TensorReading, RefusesMalformedLayouts) {
  source.byte_offset = 2;
  expect_refusal("not aligned to its 4-byte elements");
  shape[0] = -2;
  expect_refusal("negative size in its shape [-2, 1, 3]");
  source.shape = nullptr;
  expect_refusal("null shape");
  source.ndim = 9;
  expect_refusal("has 9 axes");
  source.ndim = -1;
  expect_refusal("has -1 axes");
}

TEST_F(TensorReading, RefusesSizesThatWouldOverflow) {
  source.strides = strides.data();
  strides[0] = std::numeric_limits<int64_t>::min();
  expect_refusal("spans 2^50 bytes or more");
  strides = {};
  shape = {int64_t{1} << 32, int64_t{1} << 32, 0};
  expect_refusal("spans 2^50 bytes or more");
}

TEST_F(TensorReading, NamesADtypeThatItRefuses) {
  for (const auto& [dtype, words] : {std::pair{treadle_dtype{TREADLE_FLOAT, 64, 1}, "is float64,"},
                                     {{TREADLE_UINT, 16, 1}, "is uint16,"},
                                     {{TREADLE_BOOL, 32, 1}, "is bool,"},
                                     {{TREADLE_FLOAT, 32, 4}, "is float32 x 4,"},
                                     {{200, 8, 1}, "is type 200"}}) {
    source.dtype = dtype;
    expect_refusal(words, TREADLE_INVALID_DTYPE);
  }
}

TEST_F(TensorReading, MatchesTheIndexOfAGpu) {
  device.id = source.device = {TREADLE_CUDA, 1};
  EXPECT_TRUE(read());
  source.device.index = 0;
  expect_refusal("x is on cuda:0, but the call runs on cuda:1");
}

}  // namespace
}  // namespace treadle
