// The codebooks on a GPU. A state becomes a word of two float16 terms, from whose sum its value
// follows, so a product can leave that addition to the tensor cores.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "cuda/instructions.cuh"
#include "cuda/launch.cuh"
#include "quantized/trellis/states.h"

namespace treadle::quantized::trellis {

using Terms = std::array<uint32_t, lane_states>;

// The same value, in a register of which the assembler knows nothing.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  return __shfl_sync(cuda::all_lanes, value, static_cast<int>(cuda::unhoisted_lane()));
}

__device__ __forceinline__ __half2 as_pair(uint32_t word) {
  return reinterpret_cast<const __half2&>(word);
}

__device__ __forceinline__ uint32_t as_word(__half2 pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ float from_float16(uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

// Before its rounding, a value is `step` * (the sum of its terms + `rest`). `rounded_pair` gives
// two values exactly as `exl3::Codebook` does.

// 3inst and mcg.
struct Halves {
  static constexpr float step = 1;
  static constexpr float rest = 0;

  __device__ __forceinline__ static uint32_t terms(uint32_t u) {
    uint32_t word;  // (u & mask) ^ flip, which the compiler would do in two instructions
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;"
        : "=r"(word)
        : "r"(u), "n"(exl3::halves_mask), "n"(exl3::halves_flip));
    return word;
  }

  __device__ __forceinline__ static __half2 rounded_pair(__half2 first, __half2 second) {
    return __hadd2(__lows2half2(first, second), __highs2half2(first, second));
  }
};

// mul1. The low term is 1024 + the sum of bytes, and the high one cancels most of its mean.
struct ByteSum {
  static constexpr int centre = 1534;
  static constexpr float step = exl3::byte_sum_step;
  static constexpr auto rest = static_cast<float>(centre + double{exl3::byte_sum_shift} / step);

  __device__ __forceinline__ static uint32_t terms(uint32_t u) {
    constexpr uint32_t base = 0x6400;  // float16's 1024, from where its numbers are the integers
    constexpr uint32_t minus_centre = 0x8000 | (base + centre - exl3::byte_sum_base);
    return __dp4a(u, 0x01010101U, minus_centre << 16 | base);
  }

  __device__ __forceinline__ static __half2 rounded_pair(__half2 first, __half2 second) {
    return __hfma2(__lows2half2(first, second), __float2half2_rn(step),
                   __float2half2_rn(exl3::byte_sum_shift));
  }
};

// Shifts and logic share one half-rate pipe, and integer products have another. This many of a
// lane's states are cut out of their words by a dot product, which evens out the two.
template <class Book, class Rate>
inline constexpr int cut_by_product = std::is_same_v<Rate, FourBits>
                                          ? (std::is_same_v<Book, Halves> ? 5 : 0)
                                          : (std::is_same_v<Book, Halves> ? 8 : 2);

// The lane's terms of a tile in shared memory.
template <class Book, class Rate>
__device__ __forceinline__ Terms read_terms(const Rate& rate, const exl3::Codebook& codebook,
                                            const std::byte* tile) {
  const States states =
      rate.read([&](uint32_t offset) { return *reinterpret_cast<const uint32_t*>(tile + offset); });
  Terms terms;
#pragma unroll
  for (int i = 0; i < lane_states; ++i) {
    const auto [word, is_upper] = states[i];
    const uint32_t state = i < cut_by_product<Book, Rate>
                               ? __dp2a_lo(word, is_upper ? 0x100U : 1U, 0U)
                               : (is_upper ? word >> 16 : word & 0xffffU);
    terms[i] = Book::terms(codebook.multiplier * state + codebook.increment);
  }
  return terms;
}

}  // namespace treadle::quantized::trellis
