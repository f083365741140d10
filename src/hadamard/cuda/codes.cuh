// The steps of `hadamard_quantize` that all GPU kernels share.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "hadamard/quantizer.h"

namespace treadle::hadamard {

// The bits of the largest magnitude, which are ordered as magnitudes are, with NaN last. `fmaxf`
// skips NaN, but one NaN in a block leaves no sum finite.
template <int width>
__device__ __forceinline__ uint32_t largest_bits(const float* sums) {
  float largest = fabsf(sums[0]);
#pragma unroll
  for (int at = 1; at < width; ++at) largest = fmaxf(largest, fabsf(sums[at]));
  return __float_as_uint(largest);
}

// The largest among `lanes` neighbouring lanes, a power of two, or among the whole warp.
__device__ __forceinline__ uint32_t largest_among_lanes(uint32_t bits, int lanes) {
#pragma unroll
  for (int distance = 1; distance < cuda::warp_size; distance *= 2) {
    if (distance < lanes) bits = max(bits, __shfl_xor_sync(cuda::all_lanes, bits, distance));
  }
  return bits;
}

// Two codes in the lowest two bytes.
template <DType codes>
__device__ __forceinline__ uint32_t encode_pair(float low, float high, float factor) {
  if constexpr (codes == DType::int8) {
    return __byte_perm(__float_as_uint(fmaf(low, factor, integer_shifter)),
                       __float_as_uint(fmaf(high, factor, integer_shifter)), 0x40);
  } else {
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pair)
        : "f"(high * factor), "f"(low * factor));
    return pair;
#else
    return __byte_perm(nearest_e4m3(low * factor), nearest_e4m3(high * factor), 0x40);
#endif
  }
}

// Writes the codes of 1, 4 or 8 sums at once.
template <DType codes, int width>
__device__ __forceinline__ void store_codes(std::byte* target, const float* sums, float factor) {
  const auto four_from = [&](int at) {
    return __byte_perm(encode_pair<codes>(sums[at], sums[at + 1], factor),
                       encode_pair<codes>(sums[at + 2], sums[at + 3], factor), 0x5410);
  };
  if constexpr (width == 1) {
    *target = static_cast<std::byte>(encode_pair<codes>(sums[0], 0, factor));
  } else if constexpr (width == 4) {
    *reinterpret_cast<uint32_t*>(target) = four_from(0);
  } else {
    static_assert(width == 8);
    *reinterpret_cast<uint2*>(target) = {four_from(0), four_from(4)};
  }
}

// Calls `visit.template operator()<codes>()`.
template <class Visitor>
__device__ __forceinline__ void with_codes(DType codes, const Visitor& visit) {
  if (codes == DType::int8) return visit.template operator()<DType::int8>();
  visit.template operator()<DType::float8>();
}

}  // namespace treadle::hadamard
