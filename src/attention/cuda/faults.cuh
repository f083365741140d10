// Flags the offsets and lengths in device memory that no host could check.
#pragma once

#include "attention/problem.h"

namespace treadle::attention {

// For all threads of a grid. They share out the sequences, since a bad one may have no tile.
__device__ __forceinline__ void check_sequences(const Problem& problem, Fault* flag) {
  const unsigned runs = ceil_div(problem.batch, blockDim.x);
#pragma unroll 1
  for (unsigned run = blockIdx.x; run < runs; run += gridDim.x) {
    const auto index = static_cast<int>(run * blockDim.x + threadIdx.x);
    if (index >= problem.batch) return;
    if (const Fault fault = problem.sequence(index).fault; fault != Fault::none) *flag = fault;
  }
}

}  // namespace treadle::attention
