// The element types that the library reads or writes.
#pragma once

#include <cstdint>
#include <string>

#include "core/integer.h"

namespace treadle {

// float8 is e4m3 without infinities. Like int8, only a quantized cache has it. An EXL3 trellis
// is int16.
enum class DType : uint8_t {
  float16,
  bfloat16,
  float32,
  int32,
  int64,
  uint64,
  uint8,
  boolean,
  int8,
  float8,
  int16
};

TREADLE_HOST_DEVICE constexpr bool is_float(DType dtype) { return dtype <= DType::float32; }

TREADLE_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype <= DType::bfloat16) return 2;
  if (dtype <= DType::int32) return 4;
  if (dtype <= DType::uint64) return 8;
  return dtype == DType::int16 ? 2 : 1;
}

// One element of a floating-point array, for code that reads too few to be worth a template.
TREADLE_HOST_DEVICE float read_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::float32) return static_cast<const float*>(data)[index];
  const uint32_t bits = static_cast<const uint16_t*>(data)[index];
  if (dtype == DType::bfloat16) return __builtin_bit_cast(float, bits << 16);
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t exponent_bias = (magnitude >= 0x7c00 ? 255U - 31 : 127U - 15) << 23;
  const float value = magnitude < 0x400  // subnormal
                          ? static_cast<float>(magnitude) * 0x1p-24F
                          : __builtin_bit_cast(float, (magnitude << 13) + exponent_bias);
  return bits == magnitude ? value : -value;
}

void append(std::string& message, DType dtype);

}  // namespace treadle
