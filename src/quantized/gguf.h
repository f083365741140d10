// The block types of GGUF files. Each is one decoder, which the CPU and the GPU share.
//
// A decoder has the `weights` and `bytes` of a block, and two functions of one:
//
//   code(block, e)    the integer that stands for weight e
//   scale(block, e)   what turns it into the weight; the same throughout each `group` weights
//
// `code` reads through `ScalarBytes`, or through its like that gives a vector for weights e, e + 1
// and so on. So within each run of 16 weights, neighbours must lie in neighbouring bytes or bits.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/integer.h"

namespace treadle::quantized::gguf {

// The numbers are those of the files.
enum class Type : uint8_t { q4_0 = 2, q5_0 = 6, q8_0 = 8, q4_k = 12, q5_k = 13, q6_k = 14 };

// weight = factor * code - minimum. The product is exact in float32, so fusing changes nothing.
struct Scale {
  float factor = 0;
  float minimum = 0;
};

// The bytes of a block, at any address.
struct ScalarBytes {
  const uint8_t* data;

  TREADLE_HOST_DEVICE constexpr int byte(int at) const { return data[at]; }
  TREADLE_HOST_DEVICE constexpr int signed_byte(int at) const {
    return static_cast<int8_t>(data[at]);
  }
  // Bit `index` of the little-endian number that starts at a byte.
  TREADLE_HOST_DEVICE constexpr int bit(int at, int index) const {
    return data[at + index / 8] >> index % 8 & 1;
  }
  TREADLE_HOST_DEVICE float float16(int at) const {
    const auto bits = static_cast<uint16_t>(data[at] | data[at + 1] << 8);
    return read_float(&bits, DType::float16, 0);
  }
};

struct Q8_0 {
  static constexpr Type type = Type::q8_0;
  static constexpr const char* name = "Q8_0";
  static constexpr int weights = 32, bytes = 34, group = 32;
  static constexpr bool has_minimum = false;

  template <class Bytes>
  TREADLE_HOST_DEVICE static constexpr auto code(Bytes block, int e) {
    return block.signed_byte(2 + e);
  }
  TREADLE_HOST_DEVICE static Scale scale(ScalarBytes block, int /*e*/) {
    return {block.float16(0)};
  }
};

struct Q4_0 {
  static constexpr Type type = Type::q4_0;
  static constexpr const char* name = "Q4_0";
  static constexpr int weights = 32, bytes = 18, group = 32;
  static constexpr bool has_minimum = false;

  template <class Bytes>
  TREADLE_HOST_DEVICE static constexpr auto code(Bytes block, int e) {
    return (block.byte(2 + e % 16) >> e / 16 * 4 & 15) - 8;
  }
  TREADLE_HOST_DEVICE static Scale scale(ScalarBytes block, int /*e*/) {
    return {block.float16(0)};
  }
};

struct Q5_0 {
  static constexpr Type type = Type::q5_0;
  static constexpr const char* name = "Q5_0";
  static constexpr int weights = 32, bytes = 22, group = 32;
  static constexpr bool has_minimum = false;

  template <class Bytes>
  TREADLE_HOST_DEVICE static constexpr auto code(Bytes block, int e) {
    return ((block.byte(6 + e % 16) >> e / 16 * 4 & 15) | block.bit(2, e) << 4) - 16;
  }
  TREADLE_HOST_DEVICE static Scale scale(ScalarBytes block, int /*e*/) {
    return {block.float16(0)};
  }
};

// Q4_K and Q5_K open with two float16 numbers, and 12 bytes that hold 6-bit multiples of both for
// each of 8 groups.
TREADLE_HOST_DEVICE Scale six_bit_scale(ScalarBytes block, int group) {
  const int first = block.byte(4 + group % 4);
  const int second = block.byte(8 + group % 4);
  const int third = block.byte(12 + group % 4);
  const int factor = group < 4 ? first & 63 : (third & 15) | first >> 6 << 4;
  const int minimum = group < 4 ? second & 63 : third >> 4 | second >> 6 << 4;
  return {block.float16(0) * static_cast<float>(factor),
          block.float16(2) * static_cast<float>(minimum)};
}

struct Q4_K {
  static constexpr Type type = Type::q4_k;
  static constexpr const char* name = "Q4_K";
  static constexpr int weights = 256, bytes = 144, group = 32;
  static constexpr bool has_minimum = true;

  template <class Bytes>
  TREADLE_HOST_DEVICE static constexpr auto code(Bytes block, int e) {
    return block.byte(16 + e / 64 * 32 + e % 32) >> e / 32 % 2 * 4 & 15;
  }
  TREADLE_HOST_DEVICE static Scale scale(ScalarBytes block, int e) {
    return six_bit_scale(block, e / group);
  }
};

struct Q5_K {
  static constexpr Type type = Type::q5_k;
  static constexpr const char* name = "Q5_K";
  static constexpr int weights = 256, bytes = 176, group = 32;
  static constexpr bool has_minimum = true;

  template <class Bytes>
  TREADLE_HOST_DEVICE static constexpr auto code(Bytes block, int e) {
    const auto low = block.byte(48 + e / 64 * 32 + e % 32) >> e / 32 % 2 * 4 & 15;
    const auto high = block.byte(16 + e % 32) >> e / 32 & 1;
    return low | high << 4;
  }
  TREADLE_HOST_DEVICE static Scale scale(ScalarBytes block, int e) {
    return six_bit_scale(block, e / group);
  }
};

struct Q6_K {
  static constexpr Type type = Type::q6_k;
  static constexpr const char* name = "Q6_K";
  static constexpr int weights = 256, bytes = 210, group = 16;
  static constexpr bool has_minimum = false;

  template <class Bytes>
  TREADLE_HOST_DEVICE static constexpr auto code(Bytes block, int e) {
    const auto low = block.byte(e / 128 * 64 + e % 64) >> e / 64 % 2 * 4 & 15;
    const auto high = block.byte(128 + e / 128 * 32 + e % 32) >> e / 32 % 4 * 2 & 3;
    return (low | high << 4) - 32;
  }
  TREADLE_HOST_DEVICE static Scale scale(ScalarBytes block, int e) {
    return {block.float16(208) * static_cast<float>(block.signed_byte(192 + e / group))};
  }
};

// Calls `visit(Block{})` for every decoder. A new one is listed here.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
TREADLE_HOST_DEVICE constexpr void for_each_block(const Visitor& visit) {
  visit(Q8_0{});
  visit(Q4_0{});
  visit(Q5_0{});
  visit(Q4_K{});
  visit(Q5_K{});
  visit(Q6_K{});
}

template <class Visitor>
struct IfType {
  Type type;
  const Visitor& visit;

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class Block>
  TREADLE_HOST_DEVICE constexpr void operator()(Block block) const {
    if (type == Block::type) visit(block);
  }
};

// Calls `visit(Block{})` with a type's decoder: with_block(type, [&]<class Block>(Block) { ... }).
template <class Visitor>
TREADLE_HOST_DEVICE constexpr void with_block(Type type, const Visitor& visit) {
  for_each_block(IfType<Visitor>{type, visit});
}

// Weight e of one block.
template <class Block>
TREADLE_HOST_DEVICE float decode(const uint8_t* block, int e) {
  const Scale scale = Block::scale({block}, e);
  return scale.factor * static_cast<float>(Block::code(ScalarBytes{block}, e)) - scale.minimum;
}

}  // namespace treadle::quantized::gguf
