// The floating-point element types on the device, and their conversions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"

namespace treadle::cuda {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

// Calls `visit.template operator()<Element>()` for a floating-point dtype.
template <class Visitor>
__host__ decltype(auto) with_element(DType dtype, const Visitor& visit) {
  if (dtype == DType::float16) return visit.template operator()<Float16>();
  if (dtype == DType::bfloat16) return visit.template operator()<BFloat16>();
  return visit.template operator()<float>();
}

// Two floats rounded to a 16-bit type, `low` in the low half.
template <class Element>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<Element, Float16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class Element>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<Element, Float16>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
}

}  // namespace treadle::cuda
