#include "matmul/thin/plan.h"

#include <algorithm>
#include <limits>

#include "matmul/sm90/plan.h"

namespace treadle::matmul::thin {
namespace {

using cuda::sm90::RowMap;
using sm90::batch_axis;
using sm90::extent_of;

bool lies_by_rows(const Product& product) {
  return product.b.column_stride == 1 ? product.b.row_stride != 1
                                      : product.b.row_stride != 1 && product.depth > 1;
}

bool is_dense(const Product& product, const Matrix& weights) {
  return lies_by_rows(product) ? weights.column_stride == 1 || product.columns == 1
                               : weights.row_stride == 1 || product.depth == 1;
}

RowMap::Tensor weights_of(const Problem& problem, const Matrix& weights) {
  const Product& product = problem.first;
  return lies_by_rows(product)
             ? sm90::tensor_of(problem, weights, &Offsets::b, product.depth, product.columns)
             : sm90::tensor_of(problem, weights.transposed(), &Offsets::b, product.columns,
                               product.depth);
}

// A box is one line wide. Where rows go on, memory serves the next box's lines with it.
RowMap map_of(const RowMap::Tensor& tensor, int box_rows) {
  static_assert(slab_columns == panel_depth, "a slab's box is the same in both layouts");
  return RowMap::of(
      tensor, box_rows, panel_depth,
      tensor.channels > panel_depth ? RowMap::Fetch::two_lines : RowMap::Fetch::one_line);
}

bool repeats_b(const Axis& axis) { return axis.size > 1 && axis.stride.b == 0; }

bool fits_runs(const Problem& problem) {
  const Product& product = problem.first;
  const Matrix& out = product.out;
  const int64_t counts = product.columns | (product.rows == 1 ? 0 : out.row_stride) |
                         batch_axis(problem, 0).stride.out | batch_axis(problem, 1).stride.out;
  const int run_bytes = run_columns * size_of(out.dtype);
  return out.column_stride == 1 && counts % run_columns == 0 &&
         reinterpret_cast<uintptr_t>(out.data) % run_bytes == 0;
}

Division divide(const Extent& extent, const Device& device) {
  const Cut cut = choose_cut(extent, device.multiprocessors);
  return {extent, cut, device.multiprocessors};
}

}  // namespace

Arguments::Arguments(const Problem& problem, const Device& device)
    : division(divide(extent_of(problem), device)),
      splits(static_cast<uint32_t>(division.splits)),
      inner(static_cast<uint32_t>(batch_axis(problem, 1).size)),
      tile_columns(Cut{.slabs = division.slabs}.tile_columns(extent_of(problem))),
      early_steps(division.splits == 1 ? std::numeric_limits<int>::max() : division.stages),
      b_by_rows(lies_by_rows(problem.first)),
      b_repeats(repeats_b(batch_axis(problem, 0)) || repeats_b(batch_axis(problem, 1))),
      has_whole_runs(fits_runs(problem)),
      is_direct(has_whole_runs && problem.first.epilogue.is_plain()),
      outer_stride(batch_axis(problem, 0).stride.out),
      inner_stride(batch_axis(problem, 1).stride.out),
      product(problem.first) {
  column_tiles = cuda::Divisor(static_cast<uint32_t>(ceil_div(product.columns, tile_columns)));
  a = map_of(sm90::a_of(problem), width_for(static_cast<int>(product.rows)));
  b[0] = map_of(weights_of(problem, product.b), slab_columns);
  b[1] = product.is_gated ? map_of(weights_of(problem, product.up), slab_columns) : b[0];
}

const char* refuse(const Problem& problem, const Device& /*device*/) {
  const Product& product = problem.first;
  const Matrix& second = sm90::second_weights(product);
  if (product.is_mixed() || product.a.dtype == DType::float32) {
    return "needs both operands to be float16, or both bfloat16";
  }
  if (problem.empty()) return nullptr;
  if (product.rows > most_rows) return "needs M to be at most 128";
  if (product.depth == 0) return "needs K to be at least 1";
  if (product.depth > 1 && product.a.column_stride != 1) return "needs a to be dense along K";
  if (!is_dense(product, product.b) || !is_dense(product, second)) {
    return "needs b, or both weights, to be dense along K or along N";
  }
  if (problem.batch.rank > 2) return "needs batch axes that fold into two";
  if (std::max({product.columns, product.depth, problem.batch.count()}) >= sm90::size_limit ||
      problem.batch.count() * ceil_div(product.columns, slab_columns) >= sm90::size_limit) {
    return "needs N, K and the number of tiles to be below 2^30";
  }
  for (const RowMap::Tensor& tensor :
       {sm90::a_of(problem), weights_of(problem, product.b), weights_of(problem, second)}) {
    if (const char* reason = RowMap::refuse(tensor)) return reason;
  }
  return nullptr;
}

bool pays(const Problem& problem, const Device& device) {
  if (problem.empty()) return false;
  const Extent extent = extent_of(problem);
  // Most of each slab would be padding.
  if (extent.columns < slab_columns / 2) return false;
  // Writing out would take much of the time, and the other kernels do that better.
  constexpr int least_depth_per_row = 4;
  if (extent.rows > least_width && extent.depth < least_depth_per_row * extent.rows) return false;
  if (!device.has_cublaslt) return true;
  if (extent.rows > most_rows / 2 && !extent.is_gated) return false;

  // cuBLASLt starts more slowly, but can split K further than a cluster can, and shares a between
  // blocks. So it wins where something other than memory would be the limit for long.
  constexpr double head_start = 3;
  constexpr double cublaslt_slowness = 1.25;
  const Estimate estimate(extent, choose_cut(extent, device.multiprocessors),
                          device.multiprocessors);
  return std::max(estimate.l2, estimate.busiest) <=
         cublaslt_slowness * estimate.memory + head_start;
}

}  // namespace treadle::matmul::thin
