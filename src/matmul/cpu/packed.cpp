// The CPU kernel for any problem. A task sums one block of out. For each slice of the depth it
// copies a's rows to floats, which stay in L2, and sweeps them with one panel of b after another,
// which stays in L1. Only those copies see a dtype or a stride.
#include <algorithm>

#include "cpu/kernel_rows.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"
#include "matmul/cpu/blocks.h"
#include "matmul/cpu/division.h"
#include "matmul/cpu/prefetcher.h"

namespace treadle::matmul::inline TREADLE_ISA {
namespace {

using namespace cpu;

// A tile's sums fill three quarters of the registers. At the bottom edge it loses a third at a
// time.
constexpr int tile_vectors = 2;
constexpr int tile_columns = tile_vectors * lanes;
constexpr int tile_rows = registers * 3 / 4 / tile_vectors;
constexpr int row_step = tile_rows / 3;

constexpr int64_t slice_depth = 256;
constexpr int64_t max_block_size = 512;

// Pitches are kept off powers of two, at which a tile's rows would share a cache set.
constexpr int64_t line_floats = cache_line_bytes / sizeof(float);
constexpr int64_t a_pitch = slice_depth + line_floats;

// How often, along the depth, a tile asks for some of what will be copied next.
constexpr int64_t prefetch_depth = 32;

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

void multiply_block(const Product& product, const Block& block) {
  const int64_t rows = round_up(block.rows, row_step);
  const int64_t width = round_up(block.columns, tile_columns);
  const int64_t all_columns = product.projections() * width;  // b's, then up's
  const int64_t sums_pitch = all_columns + line_floats;
  const Scratch<float> a(rows * a_pitch);
  const Scratch<float> panel(slice_depth * tile_columns);
  const Scratch<float> sums(rows * sums_pitch);
  std::fill(&a[block.rows * a_pitch], &a[rows * a_pitch], 0.0F);
  const auto operand_at = [&](int64_t column) { return column < width ? product.b : product.up; };
  const auto depth_at = [&](int64_t k) { return std::min(slice_depth, product.depth - k); };
  const auto slice_at = [&](int64_t k) {
    return Block{block.first_row, block.rows, k, depth_at(k)};
  };
  const auto panel_at = [&](int64_t k, int64_t column) {
    return Block{k, depth_at(k), block.first_column + column % width,
                 std::min<int64_t>(tile_columns, block.columns - column % width)};
  };

  // A depth of 0 takes one pass too, which leaves zeros.
  for (int64_t k = 0; k == 0 || k < product.depth; k += slice_depth) {
    const int64_t depth = depth_at(k);
    const int64_t panel_steps = ceil_div(rows, tile_rows) * ceil_div(depth, prefetch_depth);
    read_block(product, product.a, slice_at(k), {a.data(), a_pitch});
    Prefetcher next_slice(product.a, slice_at(k + depth), panel_steps * all_columns / tile_columns);

    for (int64_t column = 0; column < all_columns; column += tile_columns) {
      const Block current = panel_at(k, column);
      if (current.columns < tile_columns) std::fill_n(panel.data(), depth * tile_columns, 0.0F);
      read_block(product, operand_at(column), current, {panel.data(), tile_columns});

      const int64_t next = (column + tile_columns) % all_columns;
      Prefetcher next_panel(operand_at(next), panel_at(next > 0 ? k : k + depth, next),
                            panel_steps);
      for (int64_t row = 0; row < rows; row += tile_rows) {
        tile_for(rows - row)(&a[row * a_pitch], panel.data(), depth,
                             {&sums[row * sums_pitch + column], sums_pitch}, k == 0, next_slice,
                             next_panel);
      }
    }
  }
  write_block(product, block, {sums.data(), sums_pitch}, {&sums[width], sums_pitch});
}

void run(const Problem& given, const Launch& launch) {
  const bool transposes = given.first.out.has_dense_columns() && !given.first.is_gated;
  const Problem problem = transposes ? given.transposed() : given;
  const Product& first = problem.first;
  const Division coarsest{
      .products = problem.batch.count(),
      .rows = {first.rows, row_step, ceil_div(first.rows, max_block_size)},
      .columns = {first.columns, tile_columns,
                  ceil_div(first.columns * first.projections(), max_block_size)}};

  // About four vector multiply-adds a nanosecond, and as long again to move each sum and each of b.
  const double vectors = static_cast<double>(coarsest.products * coarsest.columns.steps()) *
                         tile_vectors * first.projections();
  const double steps =
      static_cast<double>(first.rows + tile_rows) * static_cast<double>(first.depth + lanes);
  const int threads = threads_for(launch.device(), vectors * steps / 4);
  const Division division = coarsest.shared_among(threads);

  parallel_for(threads, division.tasks(), [&](int64_t task) {
    const auto& [products, rows, columns] = division;
    const int64_t row = task % rows.parts;
    const int64_t column = task / rows.parts % columns.parts;
    multiply_block(
        problem.product(task / rows.parts / columns.parts),
        {rows.start(row), rows.length(row), columns.start(column), columns.length(column)});
  });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(packed, .run = run);

}  // namespace treadle::matmul::inline TREADLE_ISA
