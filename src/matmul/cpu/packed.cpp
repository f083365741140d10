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
#include "matmul/cpu/tile.h"

namespace treadle::matmul::inline TREADLE_ISA {
namespace {

using namespace cpu;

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
    const int64_t panel_steps = prefetch_steps(rows, depth);
    read_block(product, product.a, slice_at(k), {a.data(), a_pitch});
    Prefetcher next_slice(product.a, slice_at(k + depth), panel_steps * all_columns / tile_columns);

    for (int64_t column = 0; column < all_columns; column += tile_columns) {
      const Block current = panel_at(k, column);
      if (current.columns < tile_columns) std::fill_n(panel.data(), depth * tile_columns, 0.0F);
      read_block(product, operand_at(column), current, {panel.data(), tile_columns});

      const int64_t next = (column + tile_columns) % all_columns;
      Prefetcher next_panel(operand_at(next), panel_at(next > 0 ? k : k + depth, next),
                            panel_steps);
      multiply_panel(a.data(), rows, panel.data(), depth, {&sums[column], sums_pitch}, k == 0,
                     next_slice, next_panel);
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
