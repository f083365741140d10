// Online softmax on scores in the tensor cores' register layout.
#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>
#include <type_traits>

#include "cuda/fragment.cuh"

namespace treadle::attention {

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// One float for each of a lane's two rows.
using RowValues = float[cuda::rows_per_lane];

// The running state of a lane's two rows. A score's weight is 2^(scale * (score - maximum)), where
// `scale` is positive, includes log2(e), and is the same in every call for those rows.
//
// The maximum need not be the largest score so far, as long as no weight overflows. So most steps
// leave it alone, which spares them finding a new one and correcting earlier results.
template <cuda::RowLanes lanes>
class SoftmaxOver {
 public:
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      maxima_[row] = -FLT_MAX;  // finite, to spare a row with no visible key from inf - inf
      sums_[row] = 0;
    }
  }

  // Makes the maxima cover `scores`, which `weigh` must get next, and gives the factors that
  // correct earlier results.
  template <int keys>
  __device__ __forceinline__ void raise_maxima(cuda::Sums<keys>& scores, float scale,
                                               RowValues& corrections) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const float before = maxima_[row];
      maxima_[row] = fmaxf(before, cuda::reduce_row<lanes>(lane_maximum(scores, row), larger));
      corrections[row] = fast_exp2((before - maxima_[row]) * scale);
      sums_[row] *= corrections[row];
    }
    if (__builtin_expect(__any_sync(cuda::all_lanes, any_huge(scale)), 0)) {
#pragma unroll
      for (int row = 0; row < cuda::rows_per_lane; ++row) {
        const float taken = is_huge(row, scale) ? maxima_[row] : 0;
#pragma unroll
        for (int i = 0; i < scores.per_row; ++i) scores(row, i) -= taken;
      }
    }
  }

  // Turns scores into weights, and counts them.
  template <int keys>
  __device__ __forceinline__ void weigh(cuda::Sums<keys>& scores, float scale) {
    RowValues offsets;
    find_offsets(scale, offsets);
    weigh_part(scores, scale, offsets);
  }

  // `weigh` in pieces, for kernels that multiply each as it is ready.
  __device__ __forceinline__ void find_offsets(float scale, RowValues& offsets) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      offsets[row] = is_huge(row, scale) ? 0 : offset(row, scale);
    }
  }

  template <int keys>
  __device__ __forceinline__ void weigh_part(cuda::Sums<keys>& scores, float scale,
                                             RowValues& offsets) {
    RowValues sums;
    exponentiate(scores, scale, offsets, sums);
    accept(sums);
    // Changes nothing, but makes the next piece wait for these sums. ptxas would otherwise put off
    // every addition until the last piece, and hold all weights in registers until then.
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      offsets[row] = fmaf(sums_[row], 0, offsets[row]);
    }
  }

  // The textbook step.
  template <int keys>
  __device__ __forceinline__ void update(cuda::Sums<keys>& scores, float scale,
                                         RowValues& corrections) {
    raise_maxima(scores, scale, corrections);
    weigh(scores, scale);
  }

  // The same for the rows' first scores.
  template <int keys>
  __device__ __forceinline__ void start(cuda::Sums<keys>& scores, float scale) {
    RowValues unused;
    clear();
    update(scores, scale, unused);
  }

  // Whether this lane needs `raise_maxima` before `weigh`.
  template <int keys>
  __device__ __forceinline__ bool is_outgrown_by(cuda::Sums<keys>& scores, float scale) const {
    constexpr float headroom = 8;  // weights stay below 2^8
    const float growth =
        fmaxf(lane_maximum(scores, 0) - maxima_[0], lane_maximum(scores, 1) - maxima_[1]);
    // One comparison, since every `||` here would become a branch.
    const float size = fmaxf(fabsf(maxima_[0]), fabsf(maxima_[1]));
    return fmaxf(growth, size * (headroom / huge)) * scale >= headroom;
  }

  // For kernels that can compute the scores again: turns them into weights without looking, and
  // tells whether this lane's are fit for `Element`. They count once their `sums` are accepted.
  template <class Element, int keys>
  __device__ __forceinline__ bool try_old_maxima(cuda::Sums<keys>& scores, float scale,
                                                 RowValues& sums) const {
    // bfloat16 could take more, but weights times values must stay within float32.
    constexpr float limit = std::is_same_v<Element, cuda::Float16> ? 0x1p15F : 0x1p24F;
    exponentiate(scores, scale, {offset(0, scale), offset(1, scale)}, sums);
    return (sums[0] + sums[1] < limit) & !any_huge(scale);  // && would become a branch
  }

  __device__ __forceinline__ void accept(const RowValues& sums) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) sums_[row] += sums[row];
  }

  // A row's maximum and its sum of weights, for kernels that merge parts of it.
  __device__ __forceinline__ float2 totals(int row) const {
    return {maxima_[row],
            cuda::reduce_row<lanes>(sums_[row], [](float a, float b) { return a + b; })};
  }

  // Gives the factors that normalise the rows' results, and their log-sum-exps. `sink` is one more
  // score in each sum, in natural units, or -inf.
  __device__ __forceinline__ void finish(float scale, float sink, RowValues& factors,
                                         RowValues& lse) const {
    constexpr float ln2 = std::numbers::ln2_v<float>;
    constexpr float log2e = std::numbers::log2e_v<float>;
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const float sum = totals(row).y;
      factors[row] = sum == 0 ? 0 : __fdividef(1, sum);
      lse[row] = sum == 0 ? -INFINITY : fmaf(__log2f(sum), ln2, maxima_[row] * (scale * ln2));
    }
    if (sink == -INFINITY) return;

      // The keys keep a share of the row's weight that follows from their lead over the sink.
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const float lead = lse[row] - sink;
      const float lesser = fast_exp2(-fabsf(lead) * log2e);
      factors[row] *= __fdividef(lead > 0 ? 1 : lesser, 1 + lesser);
      lse[row] = fmaf(__log2f(1 + lesser), ln2, fmaxf(lse[row], sink));
    }
  }

 private:
  static constexpr float huge = 0x1p12F;

  __device__ __forceinline__ static float larger(float a, float b) { return fmaxf(a, b); }

  template <int keys>
  __device__ __forceinline__ static float lane_maximum(cuda::Sums<keys>& scores, int row) {
    return cuda::reduce_lane(scores, row, larger);
  }

  template <int keys>
  __device__ __forceinline__ static void exponentiate(cuda::Sums<keys>& scores, float scale,
                                                      const RowValues& offsets, RowValues& sums) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
#pragma unroll
      for (int i = 0; i < scores.per_row; ++i) {
        scores(row, i) = fast_exp2(fmaf(scores(row, i), scale, -offsets[row]));
        sums[row] = i == 0 ? scores(row, i) : sums[row] + scores(row, i);
      }
    }
  }

  __device__ __forceinline__ float offset(int row, float scale) const {
    return __fmul_rn(maxima_[row], scale);
  }

  // A fused score * scale - offset leaves the offset's rounding error in the exponent. Below this
  // bound the maximum's weight still rounds to 1 in 16 bits; far above it, it would overflow. There
  // the maximum is subtracted first.
  __device__ __forceinline__ bool is_huge(int row, float scale) const {
    return fabsf(offset(row, scale)) >= huge;
  }

  __device__ __forceinline__ bool any_huge(float scale) const {
    return fmaxf(fabsf(offset(0, scale)), fabsf(offset(1, scale))) >= huge;
  }

  RowValues maxima_;
  RowValues sums_;  // of this lane's weights; a row's lanes are joined at the end
};

using Softmax = SoftmaxOver<cuda::RowLanes::quad>;

}  // namespace treadle::attention
