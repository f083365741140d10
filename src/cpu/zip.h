// Undoes `even_lanes` and `odd_lanes`.
#pragma once

#include "cpu/vector.h"

namespace treadle::cpu::inline TREADLE_ISA {

template <int half>
constexpr int zipped_lane(int lane) {
  return (half * lanes + lane) / 2 + lane % 2 * lanes;
}

// The lower or upper half of a0, b0, a1, b1, ...
template <int half>
TREADLE_INLINE Vec zipped(Vec a, Vec b) {
  return shuffle<zipped_lane<half>>(a, b);
}

}  // namespace treadle::cpu::inline TREADLE_ISA
