// Masking and online softmax on scores in the tensor cores' register layout.
#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>
#include <type_traits>

#include "attention/band.h"
#include "cuda/fragment.cuh"

namespace treadle::attention {

// Sets to -inf the scores that `band` hides. Its queries count from the warp's first row.
template <int keys>
__device__ __forceinline__ void mask(cuda::Sums<keys>& scores, Band band, int first_key) {
#pragma unroll
  for (int row = 0; row < cuda::rows_per_lane; ++row) {
    const int visible = cuda::held_before(band.key_end(cuda::fragment_row(row)) - first_key);
    // Bits become predicates seven at a time, where comparisons take an instruction each.
#pragma unroll
    for (int first = 0; first < scores.per_row; first += 32) {
      const uint32_t hidden = __funnelshift_lc(0, ~0U, max(visible - first, 0));
#pragma unroll
      for (int i = first; i < min(first + 32, scores.per_row); ++i) {
        if ((hidden & 1U << (i - first)) != 0) scores(row, i) = -INFINITY;
      }
    }
  }
}

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// One float for each of a lane's two rows.
using RowValues = float[cuda::rows_per_lane];

// The running state of a lane's two rows. It works in base 2: `scale` includes log2(e).
class Softmax {
 public:
  // Turns scores into weights relative to the new maxima, and gives the factors that make earlier
  // results so too. `scale` is positive.
  template <bool is_first, int keys>
  __device__ __forceinline__ void update(cuda::Sums<keys>& scores, float scale,
                                         RowValues& corrections) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      // Starting from a finite value spares a row with no visible key from inf - inf.
      const float before = is_first ? -FLT_MAX : maxima_[row];
      maxima_[row] = fmaxf(before, __fmul_rn(row_maximum(scores, row), scale));
      if (!is_first) corrections[row] = fast_exp2(before - maxima_[row]);
    }

    if (__builtin_expect(__any_sync(cuda::all_lanes, is_huge()), 0)) {
#pragma unroll
      for (float& score : scores.values) score = __fmul_rn(score, scale);
      scale = 1;
    }

    RowValues sums;
    exponentiate(scores, scale, sums);
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      sums_[row] = is_first ? sums[row] : fmaf(sums_[row], corrections[row], sums[row]);
    }
  }

  // Turns scores into weights relative to the maxima as they stand, which spares finding new ones
  // and correcting earlier results. Tells whether this lane's weights are fit for `Element`; they
  // count only once their `sums` are accepted.
  template <class Element, int keys>
  __device__ __forceinline__ bool try_old_maxima(cuda::Sums<keys>& scores, float scale,
                                                 RowValues& sums) const {
    // bfloat16 could take more, but weights times values must stay within float32.
    constexpr float limit = std::is_same_v<Element, cuda::Float16> ? 0x1p15F : 0x1p24F;
    exponentiate(scores, scale, sums);
    return sums[0] + sums[1] < limit && !is_huge();
  }

  __device__ __forceinline__ void accept(const RowValues& sums) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) sums_[row] += sums[row];
  }

  // The next four serve kernels that look before they leap: a step raises the maxima only if some
  // lane finds them outgrown, and then weighs its scores.
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      maxima_[row] = -FLT_MAX;
      sums_[row] = 0;
    }
  }

  template <int keys>
  __device__ __forceinline__ bool is_outgrown_by(cuda::Sums<keys>& scores, float scale) const {
    constexpr float headroom = 8;  // weights stay below 2^8
    return fmaxf(fmaf(lane_maximum(scores, 0), scale, -maxima_[0]),
                 fmaf(lane_maximum(scores, 1), scale, -maxima_[1])) > headroom ||
           is_huge();
  }

  // May apply `scale` to the scores, and then sets it to 1.
  template <int keys>
  __device__ __forceinline__ void raise_maxima(cuda::Sums<keys>& scores, float& scale,
                                               RowValues& corrections) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const float before = maxima_[row];
      maxima_[row] = fmaxf(before, __fmul_rn(row_maximum(scores, row), scale));
      corrections[row] = fast_exp2(before - maxima_[row]);
      sums_[row] *= corrections[row];
    }
    if (__builtin_expect(__any_sync(cuda::all_lanes, is_huge()), 0)) {
#pragma unroll
      for (float& score : scores.values) score = __fmul_rn(score, scale);
      scale = 1;
    }
  }

  template <int keys>
  __device__ __forceinline__ void weigh(cuda::Sums<keys>& scores, float scale) {
    RowValues sums;
    exponentiate(scores, scale, sums);
    accept(sums);
    // Changes nothing, but makes the next weights wait for these sums. ptxas would otherwise put
    // off every addition to the end of a step, and hold all weights in registers until then.
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      maxima_[row] = fmaf(sums_[row], 0, maxima_[row]);
    }
  }

  // Gives the factors that normalise the rows' results, and their log-sum-exps.
  __device__ __forceinline__ void finish(RowValues& factors, RowValues& lse) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const float sum = cuda::reduce_quad(sums_[row], [](float a, float b) { return a + b; });
      factors[row] = sum == 0 ? 0 : __fdividef(1, sum);
      lse[row] = (maxima_[row] + __log2f(sum)) * std::numbers::ln2_v<float>;
    }
  }

 private:
  template <int keys>
  __device__ __forceinline__ void exponentiate(cuda::Sums<keys>& scores, float scale,
                                               RowValues& sums) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
#pragma unroll
      for (int i = 0; i < scores.per_row; ++i) {
        scores(row, i) = fast_exp2(fmaf(scores(row, i), scale, -maxima_[row]));
        sums[row] = i == 0 ? scores(row, i) : sums[row] + scores(row, i);
      }
    }
  }

  template <int keys>
  __device__ __forceinline__ static float lane_maximum(cuda::Sums<keys>& scores, int row) {
    return cuda::reduce_lane(scores, row, [](float a, float b) { return fmaxf(a, b); });
  }

  template <int keys>
  __device__ __forceinline__ static float row_maximum(cuda::Sums<keys>& scores, int row) {
    return cuda::reduce_quad(lane_maximum(scores, row),
                             [](float a, float b) { return fmaxf(a, b); });
  }

  // A fused score * scale - maximum leaves the maximum's rounding error in the largest exponent.
  // Below this bound the weight still rounds to 1 in 16 bits; far above it, it would overflow.
  __device__ __forceinline__ bool is_huge() const {
    return fmaxf(fabsf(maxima_[0]), fabsf(maxima_[1])) >= 0x1p12F;
  }

  RowValues maxima_;  // of the scaled scores that `update` saw
  RowValues sums_;    // of this lane's weights; the quad's are joined at the end
};

}  // namespace treadle::attention
