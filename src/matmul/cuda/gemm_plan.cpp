#include "matmul/cuda/gemm_plan.h"

#include <array>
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

// What a matrix's address stays a multiple of, as it moves by steps whose bits are in `steps`.
uint32_t alignment_of(const Matrix& matrix, int64_t steps) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(matrix.data) |
                        static_cast<uint64_t>(steps) * size_of(matrix.dtype) |
                        cuda::Gemm::full_alignment;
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

// Halves the piece until it spans under `span_limit` bytes of a tensor, in which the depth spans
// `depth_span` elements. False if it cannot, since a sum is never cut.
bool fit_piece(GemmPlan& plan, int64_t Offsets::*tensor, DType dtype, int64_t depth_span,
               int64_t span_limit) {
  constexpr std::array sizes{&Piece::matrices, &Piece::rows, &Piece::columns};
  const auto span_along = [&](int64_t Piece::*size) {
    Piece last;
    last.*size = plan.piece.*size - 1;
    return plan.offsets_of(last).*tensor;
  };
  while (true) {
    int64_t span = depth_span + 1;
    for (const auto size : sizes) span += span_along(size);
    if (span * size_of(dtype) < span_limit) return true;
    const auto longest = std::ranges::max(sizes, {}, span_along);
    if (span_along(longest) == 0) return false;
    plan.piece.*longest =
        static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(plan.piece.*longest - 1)));
  }
}

const char* cut_into_pieces(GemmPlan& plan, int64_t span_limit) {
  const auto& [rows, columns, depth, a, b, up, out, is_gated, precision, epilogue] = plan.first;
  plan.piece = {std::min(plan.strided.size, GemmPlan::max_batch), rows, columns};
  if (!fit_piece(plan, &Offsets::a, a.dtype, a.offset(0, depth - 1), span_limit) ||
      !fit_piece(plan, &Offsets::b, b.dtype, b.offset(depth - 1, 0), span_limit) ||
      !fit_piece(plan, &Offsets::out, out.dtype, 0, span_limit)) {
    return "needs each row of a and each column of b to span under 2 GiB";
  }
  const Piece& piece = plan.piece;
  const int64_t calls = plan.looped.count() * ceil_div(plan.strided.size, piece.matrices) *
                        ceil_div(rows, piece.rows) * ceil_div(columns, piece.columns);
  const double work =
      static_cast<double>(piece.matrices * piece.rows * piece.columns) * static_cast<double>(depth);
  if (calls > few_calls && work < worthwhile_call) {
    return "would need many small calls, since one takes one batch stride and 2 GiB of a tensor";
  }
  return nullptr;
}

// For a plan whose matrices all have layouts.
cuda::Gemm gemm_of(const GemmPlan& plan, const Batch& batch) {
  const Product& product = plan.first;
  const Piece& piece = plan.piece;
  const int64_t row_step = piece.rows < product.rows ? piece.rows : 0;
  const int64_t column_step = piece.columns < product.columns ? piece.columns : 0;
  const auto batched = [&](const Matrix& matrix, int64_t rows, int64_t columns,
                           int64_t Offsets::*tensor) {
    cuda::BlasLayout layout = layout_of(matrix, rows, columns).value_or(cuda::BlasLayout{});
    layout.batch_stride = plan.strided.stride.*tensor;
    int64_t steps = plan.offsets_of({.rows = row_step}).*tensor |
                    plan.offsets_of({.columns = column_step}).*tensor;
    for (const Axis& axis : batch.axes) steps |= axis.stride.*tensor;
    layout.alignment = alignment_of(matrix, steps);
    return layout;
  };
  return {.m = piece.columns,
          .n = piece.rows,
          .k = product.depth,
          .left = batched(product.b, product.depth, piece.columns, &Offsets::b),
          .right = batched(product.a, piece.rows, product.depth, &Offsets::a),
          .out = batched(product.out, piece.rows, piece.columns, &Offsets::out),
          .bias_alignment =
              product.epilogue.has_bias ? alignment_of(product.epilogue.bias, column_step) : 0,
          .allows_tf32 = product.precision == Precision::tf32};
}

const char* fill(GemmPlan& plan, const Problem& problem, int64_t span_limit) {
  const Product& product = plan.first = problem.first;
  if (product.is_mixed()) return "needs operands of one dtype";
  if (product.depth == 0) return "needs K to be at least 1";
  if (std::max({product.rows, product.columns, product.depth}) > max_size) {
    return "needs M, N and K below 2^31";
  }
  const auto out = layout_of(product.out, product.rows, product.columns);
  if (!out || !layout_of(product.a, product.rows, product.depth) ||
      !layout_of(product.b, product.depth, product.columns)) {
    return "needs each matrix to have dense rows or columns, in rising order and not overlapping";
  }
  if (out->transposed) return fill(plan, problem.transposed(), span_limit);
  if (const char* reason = refuse_epilogue(product)) return reason;

  plan.looped = problem.batch;
  plan.strided = remove_strided_axis(plan.looped);
  if (const char* reason = cut_into_pieces(plan, span_limit)) return reason;
  plan.gemm = gemm_of(plan, problem.batch);
  return nullptr;
}

}  // namespace

const char* refuse_epilogue(const Product& product) {
  const Epilogue& epilogue = product.epilogue;
  // It has only ReLU and an approximate GELU, and applies them after beta.
  if (epilogue.has_activation) return "needs a product without an activation";
  // BLAS may then skip the product, and with it any NaN.
  if (epilogue.alpha == 0) return "needs an alpha other than 0";
  if (!epilogue.has_bias) return nullptr;
  if (epilogue.bias.dtype != product.out.dtype) return "needs bias to have out's dtype";
  const bool is_dense = product.columns == 1 || epilogue.bias.column_stride == 1;
  if (is_dense && epilogue.bias.row_stride == 0) return nullptr;
  return "needs a dense bias, along the axis on which out is dense";
}

GemmPlan::GemmPlan(const Problem& problem, int64_t span_limit) {
  if (!problem.empty()) refusal = fill(*this, problem, span_limit);
}

}  // namespace treadle::matmul
