// Hiding scores in the tensor cores' register layout.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/band.h"
#include "cuda/fragment.cuh"

namespace treadle::attention {

// Sets to -inf a lane's values of one row whose bits are set. Bits become predicates seven at a
// time, where comparisons would take an instruction each.
template <int keys>
__device__ __forceinline__ void hide(cuda::Sums<keys>& scores, int row, uint32_t bits) {
  static_assert(cuda::Sums<keys>::per_row <= 32);
#pragma unroll
  for (int i = 0; i < scores.per_row; ++i) {
    if ((bits & 1U << i) != 0) scores(row, i) = -INFINITY;
  }
}

// The bits of a lane's values from `column` on, which may lie outside the tile on either side.
__device__ __forceinline__ uint32_t bits_from(int column) {
  return __funnelshift_lc(0, ~0U, max(cuda::held_before(column), 0));
}

enum class Edges { begin, end, both };

// Hides the keys beyond those edges of `band`. Its queries count from the warp's first row.
template <Edges edges = Edges::both, int keys>
__device__ __forceinline__ void mask(cuda::Sums<keys>& scores, Band band, int first_key) {
#pragma unroll
  for (int row = 0; row < cuda::rows_per_lane; ++row) {
    const int query = cuda::fragment_row(row);
    const uint32_t early = edges == Edges::end ? 0 : ~bits_from(band.key_begin(query) - first_key);
    const uint32_t late = edges == Edges::begin ? 0 : bits_from(band.key_end(query) - first_key);
    hide(scores, row, early | late);
  }
}

}  // namespace treadle::attention
