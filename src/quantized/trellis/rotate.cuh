// A warp's rotations of runs of activations.
#pragma once

#include <array>
#include <cstddef>

#include "core/butterfly.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "quantized/trellis/plan.h"
#include "quantized/trellis/terms.cuh"

namespace treadle::quantized::trellis {

inline constexpr int lane_values = exl3::rotation / cuda::warp_size;

// The Hadamard transform, without its norm, of runs of which each lane holds four values. Any two
// bits of an index may choose among those, and the results lie as the inputs did.
template <size_t count>
__device__ __forceinline__ void rotate(std::array<float, count>& values) {
  butterflies<1>(values);
  butterflies<2>(values);
#pragma unroll
  for (int bit = 1; bit < cuda::warp_size; bit *= 2) {
    const float sign = (threadIdx.x & bit) == 0 ? 1.0F : -1.0F;
#pragma unroll
    for (size_t i = 0; i < count; ++i) {
      values[i] = fmaf(sign, values[i], __shfl_xor_sync(cuda::all_lanes, values[i], bit));
    }
  }
}

// For a normal power of two below 2^127.
__device__ __forceinline__ float inverse_of_power(float power) {
  return __uint_as_float(2 * __float_as_uint(1.0F) - __float_as_uint(power));
}

// Not for Turing.
__device__ __forceinline__ uint32_t largest_of_warp(uint32_t value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// The power of two that leaves the largest of a run in [2^14, 2^15), unless the run is tiny.
__device__ __forceinline__ float scale_of(const float* values) {
  constexpr uint32_t doubling = 1U << 23;
  const float own =
      fmaxf(fmaxf(fabsf(values[0]), fabsf(values[1])), fmaxf(fabsf(values[2]), fabsf(values[3])));
  const uint32_t largest = largest_of_warp(__float_as_uint(own));
  return __uint_as_float(max(largest & -doubling, 15 * doubling) - 14 * doubling);
}

// Zero unless it `exists`. As a conditional expression, each load would get address arithmetic of
// its own.
__device__ __forceinline__ uint16_t load_if(bool exists, const uint16_t* source) {
  uint16_t bits = 0;
  asm volatile("{ .reg .pred exists; setp.ne.u32 exists, %2, 0; @exists ld.global.u16 %0, [%1]; }"
               : "+h"(bits)
               : "l"(source), "r"(static_cast<uint32_t>(exists))
               : "memory");
  return bits;
}

// Fills `rotated` with B(x * suh) for one run of `count` rows. Rows that do not exist repeat the
// last that does.
template <class Book, int count>
__device__ __forceinline__ void rotate_inputs(const Problem& problem, const Weight& weight,
                                              int first_row, int run, RotatedRun* rotated) {
  const int lane = static_cast<int>(threadIdx.x % cuda::warp_size);
  const int first = run * exl3::rotation + RotatedRun::first_input(lane);
  const int inputs_left = static_cast<int>(problem.depth) - first;
  const auto* const x = reinterpret_cast<const uint16_t*>(problem.x.data) + first;
  const auto place = [](int i) { return i % 2 + i / 2 * 8; };

  uint16_t suh[lane_values];
  uint16_t inputs[count][lane_values];
#pragma unroll
  for (int row = 0; row < count; ++row) {
    const uint16_t* const own =
        x + min(first_row + row, static_cast<int>(problem.rows) - 1) * problem.x.row_stride;
#pragma unroll
    for (int i = 0; i < lane_values; ++i) {
      inputs[row][i] = load_if(place(i) < inputs_left, own + place(i));
    }
  }
#pragma unroll
  for (int i = 0; i < lane_values; ++i) suh[i] = (weight.suh + first)[place(i)];

  std::array<float, count * lane_values> values;
#pragma unroll
  for (int i = 0; i < count * lane_values; ++i) {
    const uint16_t bits = inputs[i / lane_values][i % lane_values];
    const float input = problem.x.dtype == DType::float16
                            ? from_float16(bits)
                            : cuda::unpack_pair<cuda::BFloat16>(bits).x;
    values[i] = input * (from_float16(suh[i % lane_values]) * exl3::rotation_norm);
  }
  const auto unrotated = values;
  rotate(values);

#pragma unroll
  for (int row = 0; row < count; ++row) {
    const float* const own = &values[row * lane_values];
    const float scale = scale_of(own);
    const float factor = inverse_of_power(scale);
    reinterpret_cast<uint2*>(rotated[row].pairs)[lane] = {
        cuda::pack_pair<cuda::Float16>(own[0] * factor, own[1] * factor),
        cuda::pack_pair<cuda::Float16>(own[2] * factor, own[3] * factor)};
    if (lane == 0) {
      rotated[row].scale = scale;
      // The results of a Hadamard transform add up to its first input times its size.
      rotated[row].offset =
          unrotated[row * lane_values] * (exl3::rotation * Book::rest * Book::step);
    }
  }
}

}  // namespace treadle::quantized::trellis
