// Brings a block that will soon be copied to L2, a little at a time. A burst of requests would fill
// the core's miss buffers, and stall the arithmetic that is to hide them.
#pragma once

#include <algorithm>

#include "cpu/element.h"
#include "cpu/scratch.h"
#include "matmul/cpu/blocks.h"

namespace treadle::matmul::inline TREADLE_ISA {

class Prefetcher {
 public:
  // It is done after `steps` calls of `step`. A matrix without a dense axis is left alone.
  Prefetcher(const Matrix& matrix, const Block& block, int64_t steps) {
    const bool by_rows = matrix.column_stride == 1;
    if (!by_rows && matrix.row_stride != 1) return;
    run_ = matrix.shifted(matrix.offset(block.first_row, block.first_column)).data;
    run_stride_ = (by_rows ? matrix.row_stride : matrix.column_stride) * size_of(matrix.dtype);
    const int64_t bytes = (by_rows ? block.columns : block.rows) * size_of(matrix.dtype);
    if (bytes == 0) return;
    run_bytes_ = bytes + static_cast<int64_t>(reinterpret_cast<uintptr_t>(run_) % line_bytes);
    runs_left_ = by_rows ? block.rows : block.columns;
    lines_per_step_ =
        ceil_div(runs_left_ * ceil_div(run_bytes_, line_bytes), std::max<int64_t>(steps, 1));
  }

  TREADLE_INLINE void step() {
    for (int64_t line = 0; line < lines_per_step_ && runs_left_ > 0; ++line) {
      __builtin_prefetch(run_ + at_, /*write=*/0, /*locality=*/2);
      at_ += line_bytes;
      if (at_ < run_bytes_) continue;
      at_ = 0;
      run_ += run_stride_;
      --runs_left_;
    }
  }

 private:
  static constexpr int64_t line_bytes = cpu::cache_line_bytes;

  // A run is a dense row or column.
  const std::byte* run_ = nullptr;
  int64_t run_stride_ = 0;
  int64_t run_bytes_ = 0;
  int64_t runs_left_ = 0;
  int64_t at_ = 0;
  int64_t lines_per_step_ = 0;
};

}  // namespace treadle::matmul::inline TREADLE_ISA
