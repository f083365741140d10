// The floating-point types that tensors hold on the CPU, and their conversions to and from float.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/dtype.h"

#define TREADLE_INLINE [[gnu::always_inline]] inline

namespace treadle::cpu {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls `body(Element{})` with the type of a float dtype:
// with_element(dtype, [&]<class Element>(Element) { ... }).
template <class Body>
TREADLE_INLINE decltype(auto) with_element(DType dtype, const Body& body) {
  if (dtype == DType::float16) return body(Float16{});
  if (dtype == DType::bfloat16) return body(BFloat16{});
  return body(float{});
}

// The conversions in integer arithmetic, on scalars and on vectors alike. `Bits` is 32 bits wide
// and holds a 16-bit value in its low half. They round to nearest, ties to even, and keep NaN.
namespace portable {

template <class Float, class Bits>
TREADLE_INLINE Float from_float16(Bits half) {
  const Bits magnitude = (half & 0x7fffU) << 13;
  const Bits normal = magnitude + ((127U - 15U) << 23);
  // Read with an implicit one, which is then subtracted.
  const Float subnormal = std::bit_cast<Float>(normal + (1U << 23)) - 0x1p-14F;
  const Bits exponent = half & 0x7c00U;
  const Bits finite = exponent == 0U ? std::bit_cast<Bits>(subnormal) : normal;
  const Bits result = exponent == 0x7c00U ? magnitude | 0x7f800000U : finite;
  return std::bit_cast<Float>(result | ((half & 0x8000U) << 16));
}

template <class Bits, class Float>
TREADLE_INLINE Bits to_float16(Float value) {
  const Bits bits = std::bit_cast<Bits>(value);
  const Bits magnitude = bits & 0x7fffffffU;
  const Bits normal = (magnitude - ((127U - 15U) << 23) + 0xfffU + ((bits >> 13) & 1U)) >> 13;
  // Floats from 0.5 on are 2^-24 apart, as float16's subnormals are, so the addition rounds.
  const Bits subnormal = std::bit_cast<Bits>(std::bit_cast<Float>(magnitude) + 0.5F) & 0x7ffU;
  const Bits finite = magnitude < ((127U - 14U) << 23) ? subnormal : normal;
  const Bits special = magnitude > 0x7f800000U ? Bits{} + 0x7e00U : Bits{} + 0x7c00U;
  return (magnitude < ((127U + 16U) << 23) ? finite : special) | ((bits >> 16) & 0x8000U);
}

template <class Bits, class Float>
TREADLE_INLINE Bits to_bfloat16(Float value) {
  const Bits bits = std::bit_cast<Bits>(value);
  const Bits rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
  // NOLINTNEXTLINE(misc-redundant-expression): tests for NaN
  return (value == value ? rounded : Bits{} + 0x7fc00000U) >> 16;
}

}  // namespace portable

TREADLE_INLINE float to_float(float value) { return value; }

TREADLE_INLINE float to_float(Float16 value) {
  return portable::from_float16<float>(uint32_t{value.bits});
}

TREADLE_INLINE float to_float(BFloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}

template <class Element>
TREADLE_INLINE Element from_float(float value) {
  if constexpr (std::is_same_v<Element, Float16>) {
    return {static_cast<uint16_t>(portable::to_float16<uint32_t>(value))};
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return {static_cast<uint16_t>(portable::to_bfloat16<uint32_t>(value))};
  } else {
    return value;
  }
}

}  // namespace treadle::cpu
