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

}  // namespace

Plan::Plan(const Problem& given) : problem(oriented(given)) {
  const int64_t steps = std::clamp<int64_t>(problem.first.depth / step_depth, 1, warps);
  log_splits = static_cast<int>(std::bit_width(static_cast<unsigned>(steps))) - 1;
  const int tiles = tiles_of(size_of(problem.first.a.dtype), groups());
  log_warp_columns =
      std::countr_zero(static_cast<unsigned>(tiles * tile_lines / problem.first.projections()));
  product_blocks = ceil_div(problem.first.columns, 1 << log_block_columns());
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

const char* refuse(const Problem& problem, const Device& device) {
  if (device.code_version < 80) return "needs code for sm_80 or later";
  const Plan plan(problem);
  const Product& product = plan.problem.first;
  const Batch& batch = plan.problem.batch;
  const int most_rows = launch_rows * (product.is_mixed() ? most_mixed_launches : 1);
  if (product.rows > most_rows || product.b.dtype == DType::float32) {
    return "needs one operand of up to 16 rows or columns (64 in float32), and the other in 16 "
           "bits";
  }
  const auto holds_weights = [&](const Matrix& matrix) {
    return has_aligned_rows(matrix.transposed(), product.columns, batch, &Offsets::b);
  };
  if (product.depth % (cuda::widest_access / 2) != 0 ||
      !has_aligned_rows(product.a, product.rows, batch, &Offsets::a) || !holds_weights(product.b) ||
      (product.is_gated && !holds_weights(product.up))) {
    return "needs operands that are dense along K, in whole, aligned 16-byte chunks";
  }
  if (product.depth > size_limit || plan.blocks() > size_limit) {
    return "needs a K, and a number of tiles, of up to 2^30";
  }
  return nullptr;
}

bool fills(const Plan& plan, const Device& device) {
  constexpr int short_depth = 8 * warps * step_depth;
  return plan.problem.first.depth <= short_depth || 2 * plan.blocks() >= device.multiprocessors;
}

}  // namespace treadle::matmul::streaming
