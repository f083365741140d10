// When a GPU thread can move a row's channels eight at a time.
#pragma once

#include <algorithm>
#include <span>

#include "cuda/walk.h"
#include "merge/problem.h"

namespace treadle::merge {

inline constexpr int dense_width = 8;  // elements of any dtype that fill whole 16-byte accesses

inline bool has_aligned_rows(const Part& part) {
  const int step = cuda::widest_access / size_of(part.dtype);
  const Index& stride = part.out.stride;
  return stride[channel_axis] == 1 && cuda::is_aligned(part.out.data) &&
         std::all_of(stride.begin() + head_axis, stride.end(),
                     [&](int64_t outer) { return outer % step == 0; });
}

// Why it cannot in the problem's arrays or in `others`, or null if it can.
inline const char* refuse_packs(const Problem& problem, std::span<const Part> others = {}) {
  if (problem.shape[channel_axis] % dense_width != 0) return "needs a head size that 8 divides";
  const bool aligned =
      has_aligned_rows(problem.result) && std::ranges::all_of(others, has_aligned_rows) &&
      std::ranges::all_of(std::span(problem.parts).first(problem.count), has_aligned_rows);
  return aligned ? nullptr : "needs dense rows that are aligned to 16 bytes";
}

}  // namespace treadle::merge
