// The places of a row of a that go with a lane's 16 bytes of weights.
#pragma once

#include <type_traits>

#include "cuda/pack.cuh"

namespace treadle::matmul::streaming {

inline constexpr int lane_depth = 8;

template <class Input>
using Inputs = cuda::Pack<Input, lane_depth>;

// Zeros if they are `absent`.
template <class Input>
__device__ __forceinline__ Inputs<Input> load_inputs(const Input* source, bool absent) {
  Inputs<Input> inputs{};
  if (!absent) inputs = *reinterpret_cast<const Inputs<Input>*>(source);
  return inputs;
}

template <class Weight, class Input>
__device__ __forceinline__ void round_to(Inputs<Input>& inputs) {
  if constexpr (!std::is_same_v<Input, Weight>) {
#pragma unroll
    for (float& input : inputs.words) input = static_cast<float>(static_cast<Weight>(input));
  }
}

}  // namespace treadle::matmul::streaming
