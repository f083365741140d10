#include "matmul/cuda/few_rows/plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "matmul/cuda/alignment.h"

namespace treadle::matmul::streaming {
namespace {

constexpr int64_t size_limit = int64_t{1} << 30;

Problem oriented(const Problem& problem) {
  const Product& product = problem.first;
  const bool is_better =
      product.is_mixed() ? product.b.dtype == DType::float32 : product.columns < product.rows;
  return is_better && !product.is_gated ? problem.transposed() : problem;
}

// Up to `warps`.
unsigned steps_of(int64_t count) {
  return static_cast<unsigned>(std::clamp<int64_t>(count, 1, warps));
}

Side side_of(const Product& product, unsigned parity) {
  const Matrix& matrix = parity == 1 && product.is_gated ? product.up : product.b;
  const int64_t stride = matrix.column_stride * size_of(matrix.dtype);
  const auto last = static_cast<unsigned>(std::clamp<int64_t>(product.columns - 1, 0, size_limit));
  if (product.is_gated || last == 0) return {matrix.data, stride, last};
  return {matrix.data + parity * stride, 2 * stride, (last - parity) / 2};
}

Plan share_out(const Problem& problem, int warp_lines, unsigned splits) {
  const auto columns = static_cast<unsigned>(warp_lines / problem.first.projections());
  Plan plan{.problem = problem,
            .sides = {side_of(problem.first, 0), side_of(problem.first, 1)},
            .is_plain = problem.first.epilogue.is_plain(),
            .rounds = problem.first.rounds(problem.first.a),
            .log_warp_columns = std::countr_zero(columns),
            .log_splits = std::countr_zero(splits)};
  plan.product_blocks = ceil_div(problem.first.columns, 1 << plan.log_block_columns());
  return plan;
}

const char* refuse_layout(const Plan& plan, const Device& device) {
  if (device.code_version < 80) return "needs code for sm_80 or later";
  const Product& product = plan.problem.first;
  const Batch& batch = plan.problem.batch;
  const auto holds_weights = [&](const Matrix& matrix) {
    return has_aligned_rows(matrix.transposed(), product.columns, batch, &Offsets::b);
  };
  if (product.depth % (cuda::widest_access / 2) != 0 ||
      !has_aligned_rows(product.a, product.rows, batch, &Offsets::a) || !holds_weights(product.b) ||
      (product.is_gated && !holds_weights(product.up))) {
    return "needs operands that are dense along K, in whole, aligned 16-byte chunks";
  }
  if (std::max({product.depth, product.columns, plan.blocks()}) > size_limit) {
    return "needs an N, a K and a number of tiles of up to 2^30";
  }
  return nullptr;
}

}  // namespace

// An idle warp costs less than a second trip to memory.
Plan Plan::of_one_row(const Problem& given) {
  const unsigned steps = steps_of(ceil_div(given.first.depth, one_row::step_depth));
  return share_out(oriented(given), one_row::lines, std::bit_ceil(steps));
}

Plan Plan::of_few_rows(const Problem& given) {
  const Problem problem = oriented(given);
  const Step step = step_of(problem.first);
  return share_out(problem, step.tiles * tile_lines,
                   std::bit_floor(steps_of(problem.first.depth / step.depth)));
}

Plan Plan::slice(int64_t first) const {
  Plan plan = *this;
  Product& product = plan.problem.first;
  product.rows = std::min<int64_t>(product.rows - first, launch_rows);
  for (Matrix* matrix : {&product.a, &product.out, &product.epilogue.bias}) {
    *matrix = matrix->shifted(matrix->offset(first, 0));
  }
  return plan;
}

const char* refuse_one_row(const Problem& problem, const Device& device) {
  const Plan plan = Plan::of_one_row(problem);
  if (plan.problem.first.rows > 1 || plan.problem.first.b.dtype == DType::float32) {
    return "needs one operand of one row or column, and the other in 16 bits";
  }
  if (plan.problem.batch.rank > 0) return "needs a single product";
  return refuse_layout(plan, device);
}

const char* refuse_few_rows(const Problem& problem, const Device& device) {
  const Plan plan = Plan::of_few_rows(problem);
  const Product& product = plan.problem.first;
  const int most_rows = launch_rows * (product.is_mixed() ? most_mixed_launches : 1);
  if (product.rows > most_rows || product.b.dtype == DType::float32) {
    return "needs one operand of up to 16 rows or columns (64 in float32), and the other in 16 "
           "bits";
  }
  return refuse_layout(plan, device);
}

bool fills(const Plan& plan, const Device& device) {
  constexpr int short_depth = 8192;
  return plan.problem.first.depth <= short_depth || 2 * plan.blocks() >= device.multiprocessors;
}

}  // namespace treadle::matmul::streaming
