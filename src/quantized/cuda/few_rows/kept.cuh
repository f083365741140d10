// ptxas recomputes whatever follows from a thread's index at each use, which for addresses would
// double the main loop. It cannot see through a shuffle, so a `kept` value stays in its register.
#pragma once

#include "cuda/instructions.cuh"
#include "cuda/launch.cuh"

namespace treadle::quantized::spans {

// For whole warps.
template <class Word>
__device__ __forceinline__ Word kept(Word value) {
  return __shfl_xor_sync(cuda::all_lanes, value, 0);
}

template <class Value>
__device__ __forceinline__ Value* shared_at(uint32_t address) {
  return static_cast<Value*>(__cvta_shared_to_generic(address));
}

}  // namespace treadle::quantized::spans
