// One call of each operation through the C ABI, so that what they all promise is tested once.
//
// Every call reads a bfloat16 buffer that holds one value, and has an exact result.
#pragma once

#include <gtest/gtest.h>

#include <any>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <ostream>
#include <vector>

#include "treadle/treadle.hpp"

namespace treadle::testing {

inline constexpr int64_t side = 256;
inline constexpr int64_t elements = side * side;  // enough to be shared among threads
inline constexpr int64_t hadamard_block = 16;

using Buffer = std::vector<uint16_t>;
inline constexpr uint16_t unwritten = 0x7FC1;  // a NaN

inline uint16_t bfloat16_bits(float exact) { return std::bit_cast<uint32_t>(exact) >> 16; }

inline Buffer input_of(float value) {
  Buffer buffer(2 * elements, bfloat16_bits(value));  // glu reads twice what it writes
  buffer.insert(buffer.end(), 2, 0);                  // an int32 zero
  return buffer;
}

inline Buffer blank_output() {
  Buffer buffer(elements, unwritten);
  return buffer;
}

// Makes views of a call's two buffers, and keeps them alive.
class Operands {
 public:
  Operands(const uint16_t* input, uint16_t* output, treadle_device device = cpu)
      : input_(input), output_(output), device_(device) {}

  const treadle_tensor* in(const Sizes& shape, treadle_dtype dtype = bfloat16) {
    return view(input_, shape, dtype);
  }
  const treadle_tensor* index_zero() {
    return view(input_ != nullptr ? input_ + 2 * elements : nullptr, {1}, int32);
  }
  const treadle_tensor* out(const Sizes& shape, int64_t start = 0, treadle_dtype dtype = bfloat16) {
    return view(output_ != nullptr ? output_ + start : nullptr, shape, dtype);
  }

  // The forward call of a backward pass, with its defaults.
  template <class Args>
  Args& forward(void (*init)(Args*, size_t)) {
    Args& args = std::any_cast<Args&>(forwards_.emplace_back(Args{}));
    init(&args, sizeof args);
    return args;
  }

  // Q8_0 blocks, whose scales and codes are the input's bytes.
  const treadle_quantized_weight* blocks(int64_t outputs, int64_t inputs) {
    weight_ = {.struct_size = sizeof weight_,
               .format = TREADLE_WEIGHT_GGUF,
               .type = TREADLE_GGUF_Q8_0,
               .data = in({outputs, inputs / 32 * 34}, uint8)};
    return &weight_;
  }

 private:
  const treadle_tensor* view(const void* data, const Sizes& shape, treadle_dtype dtype) {
    return &views_.emplace_back(tensors_.emplace_back(data, dtype, shape, device_).view());
  }

  const uint16_t* input_;
  uint16_t* output_;
  treadle_device device_;
  std::deque<Tensor> tensors_;
  std::deque<treadle_tensor> views_;
  std::deque<std::any> forwards_;
  treadle_quantized_weight weight_{};
};

// Room for any operation's arguments, also from a later version.
struct AnyArgs {
  size_t struct_size = 0;
  const char* kernel = nullptr;
  std::array<unsigned char, 496> rest{};
};

struct Operation {
  const char* name;
  size_t struct_size;
  std::function<void(AnyArgs*, size_t)> init;
  std::function<void(AnyArgs&, Operands&)> bind;
  std::function<treadle_status(treadle_context*, const AnyArgs*, treadle_plan*)> plan;
  std::function<treadle_status(treadle_context*, const AnyArgs*, const treadle_launch*)> run;
  float (*result)(float input, int64_t index);

  AnyArgs args(Operands& operands) const {
    AnyArgs args;
    init(&args, struct_size);
    bind(args, operands);
    return args;
  }

  Buffer expected(float input) const {
    Buffer buffer(elements);
    for (int64_t i = 0; i < elements; ++i) buffer[i] = bfloat16_bits(result(input, i));
    return buffer;
  }

  friend void PrintTo(const Operation& operation, std::ostream* out) { *out << operation.name; }
};

const std::vector<Operation>& operations();

class EachOperation : public ::testing::TestWithParam<Operation> {
 protected:
  static const Operation& operation() { return GetParam(); }
};

#define TREADLE_FOR_EACH_OPERATION(suite)                                        \
  INSTANTIATE_TEST_SUITE_P(Operations, suite, ::testing::ValuesIn(operations()), \
                           ::testing::PrintToStringParamName())

}  // namespace treadle::testing
