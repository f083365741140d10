// `dequantize` on the CPU.
#include <algorithm>

#include "cpu/convert.h"
#include "cpu/kernel_rows.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"
#include "quantized/cpu/expand.h"

namespace treadle::quantized::dequantize::inline TREADLE_ISA {
namespace {

using namespace cpu;

void write_run(const Matrix& out, int64_t row, int64_t column, int64_t count, const float* floats) {
  write_floats(out.dtype, out.shifted(out.offset(row, column)).data, out.column_stride, count,
               floats);
}

void expand_rows(const Problem& problem, int64_t begin, int64_t end) {
  const Weight& weight = problem.weight;
  const Scratch<float> floats(weight.depth);
  for (int64_t column = begin; column < end; ++column) {
    expand_blocks(weight, column, 0, weight.depth, floats.data());
    write_run(problem.out, column, 0, weight.depth, floats.data());
  }
}

// Both rotations keep within a square of 128 x 128. Squares are numbered along out's rows.
void expand_squares(const Problem& problem, int64_t begin, int64_t end) {
  constexpr int64_t side = exl3::rotation;
  constexpr int64_t pitch = side + cache_line_bytes / sizeof(float);
  const Weight& weight = problem.weight;
  const Trellis trellis(weight);
  const Scratch<float> memory(2 * side * pitch);
  const Floats square{memory.data(), pitch};
  const Floats transposed{square.row(side), pitch};
  const int64_t across = weight.padded_depth() / side;

  for (int64_t index = begin; index < end; ++index) {
    const int64_t k = index % across * side;
    const int64_t column = index / across * side;
    trellis.expand({k, side, column, side}, square);
    for (int64_t row = 0; !problem.is_rotated && row < side; ++row) {
      rotate(square.row(row), side);
      multiply(square.row(row), side, weight.svh + column);
    }
    matmul::read_block({}, {reinterpret_cast<std::byte*>(square.data), DType::float32, 1, pitch},
                       {0, side, 0, side}, transposed);

    const int64_t rows = problem.is_rotated ? side : std::min(side, weight.columns - column);
    const int64_t count = problem.is_rotated ? side : std::min(side, weight.depth - k);
    for (int64_t row = 0; row < rows; ++row) {
      if (!problem.is_rotated) {
        rotate(transposed.row(row), side);
        multiply(transposed.row(row), side, weight.suh + k);
      }
      write_run(problem.out, column + row, k, count, transposed.row(row));
    }
  }
}

void run(const Problem& problem, const Launch& launch) {
  const Weight& weight = problem.weight;
  const bool is_exl3 = weight.format == Format::exl3;
  const int64_t squares =
      weight.padded_columns() / exl3::rotation * (weight.padded_depth() / exl3::rotation);

  // One thread writes about four weights a nanosecond.
  const double weights = static_cast<double>(weight.columns) * static_cast<double>(weight.depth);
  parallel_ranges(threads_for(launch.device(), weights / 4), is_exl3 ? squares : weight.columns,
                  [&](int64_t begin, int64_t end) {
                    (is_exl3 ? expand_squares : expand_rows)(problem, begin, end);
                  });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(expand, .run = run);

}  // namespace treadle::quantized::dequantize::inline TREADLE_ISA
