// One stage of a Hadamard transform, on a GPU thread's floats or on the CPU's vectors.
#pragma once

#include <array>
#include <cstddef>

#include "core/integer.h"

#ifdef __CUDA_ARCH__
#define TREADLE_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define TREADLE_UNROLL
#else
#define TREADLE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace treadle {

// Replaces each two values that lie `distance` apart with their sum and their difference.
template <size_t distance, class Value, size_t count>
TREADLE_HOST_DEVICE constexpr void butterflies(std::array<Value, count>& values) {
  static_assert(count % (2 * distance) == 0);
  TREADLE_UNROLL
  for (size_t pair = 0; pair < count / 2; ++pair) {
    const size_t low = pair / distance * 2 * distance + pair % distance;
    const Value difference = values[low] - values[low + distance];
    values[low] += values[low + distance];
    values[low + distance] = difference;
  }
}

}  // namespace treadle
