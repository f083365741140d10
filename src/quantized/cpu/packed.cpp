// The CPU kernel for any number of rows. It is the dense packed kernel, whose panels are decoded
// instead of copied: see matmul/cpu/packed.cpp.
#include <algorithm>
#include <optional>

#include "cpu/kernel_rows.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"
#include "matmul/cpu/division.h"
#include "matmul/cpu/tile.h"
#include "quantized/cpu/ends.h"

namespace treadle::quantized::inline TREADLE_ISA {
namespace {

using namespace cpu;
using matmul::a_pitch;
using matmul::Block;
using matmul::Prefetcher;
using matmul::slice_depth;
using matmul::tile_columns;

// Decodes rectangles of one weight's transpose, [inputs, outputs].
class Panels {
 public:
  // Whole tiles of EXL3, and whole panels of the dense kernel.
  static constexpr int64_t columns = std::max(tile_columns, exl3::tile_side);

  explicit Panels(const Weight& weight) : weight_(weight), decoded_(columns * a_pitch) {
    if (weight.format == Format::exl3) trellis_.emplace(weight);
  }

  // Decodes up to `slice_depth` inputs of `columns` outputs, into one panel after another.
  void read(const Block& block, float* panels) const {
    Matrix decoded{reinterpret_cast<std::byte*>(decoded_.data()), DType::float32, columns, 1};
    if (trellis_ && columns == tile_columns) return trellis_->expand(block, {panels, columns});
    if (trellis_) {
      trellis_->expand(block, {decoded_.data(), columns});
    } else {
      for (int64_t at = 0; at < columns; ++at) {  // the last output stands in for those beyond it
        expand_blocks(weight_, std::min(block.first_column + at, weight_.columns - 1),
                      block.first_row, block.rows, &decoded_[at * a_pitch]);
      }
      decoded.row_stride = 1;
      decoded.column_stride = a_pitch;
    }
    for (int64_t at = 0; at < columns; at += tile_columns) {
      matmul::read_block({}, decoded, {0, block.rows, at, tile_columns},
                         {panels + at * slice_depth, tile_columns});
    }
  }

  // Fetches the bytes that `read` will need.
  Prefetcher prefetcher(const Block& block, int64_t steps) const {
    const Matrix bytes{reinterpret_cast<std::byte*>(const_cast<uint8_t*>(weight_.data)),
                       DType::uint8, weight_.row_bytes, 1};
    return {bytes, bytes_of(block), steps};
  }

 private:
  Block bytes_of(const Block& block) const {
    if (trellis_) {
      constexpr int side = exl3::tile_side;
      const int tile = exl3::tile_bytes(weight_.half_bits);
      return {block.first_row / side, block.rows / side, block.first_column / side * tile,
              block.columns / side * tile};
    }
    Block bytes{block.first_column, std::min(block.columns, weight_.columns - block.first_column)};
    gguf::with_block(weight_.type, [&]<class Type>(Type) {
      static_assert(slice_depth % Type::weights == 0);
      bytes.first_column = block.first_row / Type::weights * Type::bytes;
      bytes.columns = block.rows / Type::weights * Type::bytes;
    });
    return bytes;
  }

  const Weight& weight_;
  std::optional<Trellis> trellis_;
  Scratch<float> decoded_;
};

// One projection's sums, which have room for whole steps of rows.
void sum_block(const Problem& problem, const Weight& weight, const Block& block, Floats sums) {
  const int64_t rows = round_up(block.rows, matmul::row_step);
  const Scratch<float> x(rows * a_pitch);
  const Scratch<float> decoded(slice_depth * Panels::columns);
  const Panels panels(weight);
  std::fill(&x[block.rows * a_pitch], &x[rows * a_pitch], 0.0F);
  const auto depth_at = [&](int64_t k) { return std::min(slice_depth, summed_depth(weight) - k); };
  const auto panels_at = [&](int64_t k, int64_t column) {
    return Block{k, depth_at(k), block.first_column + column, Panels::columns};
  };

  for (int64_t k = 0; k < summed_depth(weight); k += slice_depth) {
    const int64_t depth = depth_at(k);
    const int64_t steps = matmul::prefetch_steps(rows, depth);
    read_inputs(problem, weight, {block.first_row, block.rows, k, depth}, {x.data(), a_pitch});
    const int64_t next_depth = std::clamp<int64_t>(problem.depth - k - depth, 0, slice_depth);
    Prefetcher next_slice(problem.x, {block.first_row, block.rows, k + depth, next_depth},
                          steps * block.columns / tile_columns);

    for (int64_t column = 0; column < block.columns; column += Panels::columns) {
      panels.read(panels_at(k, column), decoded.data());
      const int64_t next = (column + Panels::columns) % block.columns;
      Prefetcher next_panels = panels.prefetcher(panels_at(next > 0 ? k : k + depth, next), steps);
      for (int64_t at = 0; at < Panels::columns; at += tile_columns) {
        matmul::multiply_panel(x.data(), rows, &decoded[at * slice_depth], depth,
                               {sums.data + column + at, sums.pitch}, k == 0, next_slice,
                               next_panels);
      }
    }
  }
}

void multiply_block(const Problem& problem, const Block& block) {
  const int64_t pitch = problem.projections() * block.columns + matmul::line_floats;
  const Scratch<float> memory(round_up(block.rows, matmul::row_step) * pitch);
  const Floats sums{memory.data(), pitch};
  const Floats ups{&memory[block.columns], pitch};
  sum_block(problem, problem.weight, block, sums);
  if (problem.is_gated) sum_block(problem, problem.up, block, ups);
  write_outputs(problem, block, sums, ups);
}

void run(const Problem& problem, const Launch& launch) {
  const int64_t step = column_step(problem.weight);
  const int64_t padded = round_up(problem.columns, step);
  const matmul::Division coarsest{
      .products = 1,
      .rows = {problem.rows, matmul::row_step, ceil_div(problem.rows, matmul::max_block_size)},
      .columns = {padded, step, ceil_div(padded, matmul::max_block_size)}};

  // About four vector multiply-adds a nanosecond, and as long as a tile of rows to decode.
  const double vectors = static_cast<double>(padded * problem.projections()) / lanes;
  const double steps =
      static_cast<double>(problem.rows + matmul::tile_rows) * static_cast<double>(problem.depth);
  const int threads = threads_for(launch.device(), vectors * steps / 4);
  const matmul::Division division = coarsest.shared_among(threads);

  parallel_for(threads, division.tasks(), [&](int64_t task) {
    const auto& [products, rows, columns] = division;
    const int64_t row = task % rows.parts;
    const int64_t column = task / rows.parts;
    multiply_block(problem, {rows.start(row), rows.length(row), columns.start(column),
                             columns.length(column)});
  });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(packed, .run = run);

}  // namespace treadle::quantized::inline TREADLE_ISA
