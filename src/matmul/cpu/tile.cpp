#include "matmul/cpu/tile.h"

#include <algorithm>

#include "cpu/simd.h"

namespace treadle::matmul::inline TREADLE_ISA {
namespace {

using namespace cpu;

// sums (+)= a [rows, depth] @ panel [depth, tile_columns]
template <int rows>
void multiply_tile(const float* a, const float* panel, int64_t depth, Floats sums, bool is_first,
                   Prefetcher& next_slice, Prefetcher& next_panel) {
  Vec tile[rows][tile_vectors] = {};
  for (int64_t start = 0; start < depth; start += prefetch_depth) {
    next_slice.step();
    next_panel.step();
    const int64_t end = std::min(start + prefetch_depth, depth);
#pragma GCC unroll 2
    for (int64_t k = start; k < end; ++k) {
      Vec b[tile_vectors];
      unroll<tile_vectors>(
          [&](auto j) TREADLE_INLINE_LAMBDA { b[j] = load(panel + k * tile_columns + j * lanes); });
      unroll<rows>([&](auto i) TREADLE_INLINE_LAMBDA {
        const Vec value = splat(a[i * a_pitch + k]);
        unroll<tile_vectors>(
            [&](auto j) TREADLE_INLINE_LAMBDA { tile[i][j] = fma(value, b[j], tile[i][j]); });
      });
    }
  }
  unroll<rows * tile_vectors>([&](auto index) TREADLE_INLINE_LAMBDA {
    constexpr int i = index / tile_vectors;
    constexpr int j = index % tile_vectors;
    float* sum = sums.row(i) + int64_t{j} * lanes;
    store(sum, is_first ? tile[i][j] : tile[i][j] + load(sum));
  });
}

// `rows` are left in the block, a multiple of `row_step`.
auto tile_for(int64_t rows) {
  if (rows >= tile_rows) return multiply_tile<tile_rows>;
  return rows > row_step ? multiply_tile<2 * row_step> : multiply_tile<row_step>;
}

}  // namespace

void multiply_panel(const float* a, int64_t rows, const float* panel, int64_t depth, Floats sums,
                    bool is_first, Prefetcher& next_slice, Prefetcher& next_panel) {
  for (int64_t row = 0; row < rows; row += tile_rows) {
    tile_for(rows - row)(a + row * a_pitch, panel, depth, {sums.row(row), sums.pitch}, is_first,
                         next_slice, next_panel);
  }
}

}  // namespace treadle::matmul::inline TREADLE_ISA
