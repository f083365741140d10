// Finds the steps that a block mask shows to a tile of keys.
#pragma once

#include <cstdint>

#include "attention/score.h"
#include "cuda/launch.cuh"

namespace treadle::attention::backward::sm80 {

struct ShownStep {
  int number;
  bool blocks_differ = false;  // the block mask hides some of its scores
};

// A warp looks at 32 steps at a time, and every warp finds the same.
class StepScan {
 public:
  // The first step from `number` on that shows anything, or one from `end` on. `number` grows from
  // call to call.
  template <class CoverageOf>
  __device__ __forceinline__ ShownStep find(int number, int end, const CoverageOf& coverage_of) {
#pragma unroll 1
    for (; number < end; number = end_) {
      if (number >= end_) {
        const int step = number + static_cast<int>(threadIdx.x % cuda::warp_size);
        const Coverage own = step < end ? coverage_of(step) : Coverage::none;
        shown_ = __ballot_sync(cuda::all_lanes, own != Coverage::none);
        mixed_ = __ballot_sync(cuda::all_lanes, own == Coverage::some);
        end_ = number + cuda::warp_size;
      }
      const int first_bit = cuda::warp_size - (end_ - number);
      if (const int ahead = __ffs(shown_ >> first_bit) - 1; ahead >= 0) {
        return {number + ahead, (mixed_ >> (first_bit + ahead) & 1) != 0};
      }
    }
    return {number};
  }

 private:
  int end_ = 0;         // of the steps that have been looked at
  uint32_t shown_ = 0;  // a bit for each of the last 32
  uint32_t mixed_ = 0;
};

}  // namespace treadle::attention::backward::sm80
