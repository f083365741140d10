// Keeps a value out of the way of a loop that needs every register.
#pragma once

#include <cstdint>
#include <cuda/std/bit>

#include "cuda/launch.cuh"

namespace treadle::cuda {

// A value on which a warp's lanes agree, held in one register: lane i has word i.
template <class Value>
class Parked {
 public:
  __device__ __forceinline__ explicit Parked(const Value& value) {
    const auto words = ::cuda::std::bit_cast<Words>(value);
    const uint32_t own_bit = 1U << threadIdx.x % warp_size;
#pragma unroll
    for (unsigned i = 0; i < count; ++i) {
      // Arithmetic, since the compiler turns a choice into an array in local memory.
      word_ += words.at[i] * (own_bit >> i & 1);
    }
  }

  // For all lanes together. It costs a shuffle for each word that is used.
  __device__ __forceinline__ Value get() const {
    Words words;
#pragma unroll
    for (unsigned i = 0; i < count; ++i) words.at[i] = __shfl_sync(all_lanes, word_, i);
    return ::cuda::std::bit_cast<Value>(words);
  }

 private:
  static constexpr unsigned count = sizeof(Value) / sizeof(uint32_t);
  static_assert(count <= warp_size);

  struct Words {
    uint32_t at[count];
  };

  uint32_t word_ = 0;
};

}  // namespace treadle::cuda
