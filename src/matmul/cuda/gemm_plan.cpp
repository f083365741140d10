#include "matmul/cuda/gemm_plan.h"

#include <bit>
#include <limits>
#include <optional>

namespace treadle::matmul {
namespace {

constexpr int64_t max_size = std::numeric_limits<int32_t>::max();

// Calls are issued microseconds apart, so more than a few pay only if each does this many
// multiply-adds. Otherwise one launch of our own kernel is sooner done.
constexpr int64_t few_calls = 4;
constexpr double worthwhile_call = 0x1p28;

// The distance between lines, if a matrix is `lines` dense lines of `length` that do not overlap.
std::optional<int64_t> pitch(int64_t lines, int64_t line_stride, int64_t length, int64_t stride) {
  if (length > 1 && stride != 1) return {};
  if (lines == 1) return length;
  if (line_stride < length || line_stride > max_size) return {};
  return line_stride;
}

// The layout of the matrix's transpose, whose columns are our rows.
std::optional<cuda::BlasLayout> layout_of(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (const auto leading = pitch(rows, matrix.row_stride, columns, matrix.column_stride)) {
    return cuda::BlasLayout{.dtype = matrix.dtype, .leading = *leading};
  }
  if (const auto leading = pitch(columns, matrix.column_stride, rows, matrix.row_stride)) {
    return cuda::BlasLayout{.dtype = matrix.dtype, .transposed = true, .leading = *leading};
  }
  return {};
}

// What the addresses of all of a tensor's matrices are multiples of.
uint32_t alignment_of(const Matrix& matrix, const Batch& batch, int64_t Offsets::*tensor) {
  uint64_t bits = reinterpret_cast<uintptr_t>(matrix.data) | cuda::Gemm::full_alignment;
  for (const Axis& axis : batch.axes) {
    bits |= static_cast<uint64_t>(axis.stride.*tensor * size_of(matrix.dtype));
  }
  return 1U << static_cast<unsigned>(std::countr_zero(bits));
}

// Takes out the longest axis that steps forwards.
Axis remove_strided_axis(Batch& batch) {
  int best = -1;
  for (int index = 0; index < batch.rank; ++index) {
    const auto& [size, stride] = batch.axes[index];
    if (std::min({stride.a, stride.b, stride.out}) < 0) continue;
    if (best < 0 || size >= batch.axes[best].size) best = index;
  }
  return best < 0 ? Axis{} : batch.remove(best);
}

const char* refuse_bias(const Product& product) {
  if (!product.has_bias) return nullptr;
  if (product.bias.dtype != product.out.dtype) return "needs bias to have out's dtype";
  const bool is_dense = product.columns == 1 || product.bias.column_stride == 1;
  if (is_dense && product.bias.row_stride == 0) return nullptr;
  return "needs a dense bias, along the axis on which out is dense";
}

const char* fill(GemmPlan& plan, const Problem& problem) {
  const Product& product = plan.first = problem.first;
  if (product.depth == 0) return "needs K to be at least 1";
  if (std::max({product.rows, product.columns, product.depth}) > max_size) {
    return "needs M, N and K below 2^31";
  }
  const auto left = layout_of(product.b, product.depth, product.columns);
  const auto right = layout_of(product.a, product.rows, product.depth);
  const auto out = layout_of(product.out, product.rows, product.columns);
  if (!left || !right || !out) {
    return "needs each matrix to have dense rows or columns, in rising order and not overlapping";
  }
  if (out->transposed) return fill(plan, problem.transposed());
  if (const char* reason = refuse_bias(product)) return reason;

  plan.looped = problem.batch;
  plan.strided = remove_strided_axis(plan.looped);
  const double work = static_cast<double>(plan.strided.size * product.rows * product.columns) *
                      static_cast<double>(product.depth);
  if (plan.looped.count() > few_calls && work < worthwhile_call) {
    return "would need many small calls, since no one stride walks the batch";
  }

  const auto batched = [&](cuda::BlasLayout layout, const Matrix& matrix,
                           int64_t Offsets::*tensor) {
    layout.batch_stride = plan.strided.stride.*tensor;
    layout.alignment = alignment_of(matrix, problem.batch, tensor);
    return layout;
  };
  plan.gemm = {
      .m = product.columns,
      .n = product.rows,
      .k = product.depth,
      .left = batched(*left, product.b, &Offsets::b),
      .right = batched(*right, product.a, &Offsets::a),
      .out = batched(*out, product.out, &Offsets::out),
      .bias_alignment = product.has_bias ? alignment_of(product.bias, {}, &Offsets::out) : 0};
  return nullptr;
}

}  // namespace

GemmPlan::GemmPlan(const Problem& problem) {
  if (!problem.empty()) refusal = fill(*this, problem);
}

}  // namespace treadle::matmul
