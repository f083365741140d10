// Moves neighbouring elements to or from floats. The dtype is a run-time value, so a kernel that
// mixes dtypes is compiled only once.
#pragma once

#include "cuda/pack.cuh"

namespace treadle::cuda {

template <class Element, int width>
__device__ __forceinline__ void unpack(const Pack<Element, width>& pack, float* floats) {
#pragma unroll
  for (int at = 0; at < width; ++at) floats[at] = pack[at];
}

// Both need the alignment of a `Pack` of that dtype and width. The offset is in elements.

template <int width>
__device__ __forceinline__ void read_floats(DType dtype, const std::byte* data, int64_t offset,
                                            float* floats) {
  if (dtype == DType::float16) return unpack(Pack<Float16, width>::load(data, offset), floats);
  if (dtype == DType::bfloat16) return unpack(Pack<BFloat16, width>::load(data, offset), floats);
  unpack(Pack<float, width>::load(data, offset), floats);
}

template <int width>
__device__ __forceinline__ void write_floats(DType dtype, std::byte* data, int64_t offset,
                                             const float* floats) {
  if (dtype == DType::float16) return Pack<Float16, width>::store(data, offset, floats);
  if (dtype == DType::bfloat16) return Pack<BFloat16, width>::store(data, offset, floats);
  Pack<float, width>::store(data, offset, floats);
}

}  // namespace treadle::cuda
