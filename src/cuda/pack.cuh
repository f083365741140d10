// Neighbouring elements that a thread loads or stores at once.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/walk.h"

namespace treadle::cuda {

template <class Element>
inline constexpr int widest_pack = widest_access / sizeof(Element);

// Holds them as they lie in memory, so that nothing waits for a load until a value is read.
template <class Element, int width>
struct alignas(std::min<size_t>(width * sizeof(Element), widest_access)) Pack {
  static constexpr bool in_pairs = sizeof(Element) == 2 && width > 1;
  using Word = std::conditional_t<in_pairs, uint32_t, Element>;

  Word words[in_pairs ? width / 2 : width];

  __device__ __forceinline__ static Pack load(const std::byte* data, int64_t offset) {
    return *reinterpret_cast<const Pack*>(reinterpret_cast<const Element*>(data) + offset);
  }

  // Rounds `width` values and stores them.
  __device__ __forceinline__ static void store(std::byte* data, int64_t offset,
                                               const float* values) {
    Pack pack;
#pragma unroll
    for (int at = 0; at < width; at += in_pairs ? 2 : 1) {
      if constexpr (in_pairs) {
        pack.words[at / 2] = pack_pair<Element>(values[at], values[at + 1]);
      } else {
        pack.words[at] = static_cast<Element>(values[at]);
      }
    }
    *reinterpret_cast<Pack*>(reinterpret_cast<Element*>(data) + offset) = pack;
  }

  __device__ __forceinline__ float operator[](int at) const {
    if constexpr (in_pairs) {
      const float2 pair = unpack_pair<Element>(words[at / 2]);
      return at % 2 == 0 ? pair.x : pair.y;
    } else {
      return static_cast<float>(words[at]);
    }
  }
};

}  // namespace treadle::cuda
