// Integer arithmetic that host and device code share.
#pragma once

#ifdef __CUDACC__
#define TREADLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TREADLE_HOST_DEVICE [[gnu::always_inline]] inline
#endif

namespace treadle {

// For a count that is not negative and a positive step.
template <class Int, class Step>
TREADLE_HOST_DEVICE constexpr auto ceil_div(Int count, Step step) {
  return (count + step - 1) / step;
}

template <class Int, class Step>
TREADLE_HOST_DEVICE constexpr auto round_up(Int count, Step step) {
  return ceil_div(count, step) * step;
}

}  // namespace treadle
