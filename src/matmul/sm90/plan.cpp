#include "matmul/sm90/plan.h"

#include <algorithm>

namespace treadle::matmul::sm90 {
namespace {

using cuda::sm90::RowMap;

RowMap::Tensor weights_of(const Problem& problem, const Matrix& weights) {
  const Product& product = problem.first;
  return tensor_of(problem, weights.transposed(), &Offsets::b, product.columns, product.depth);
}

RowMap::Tensor out_of(const Problem& problem) {
  const Product& product = problem.first;
  return tensor_of(problem, product.out, &Offsets::out, product.rows, product.columns);
}

Store store_of(const Problem& problem) {
  constexpr int columns_in_chunk = 8;
  const Product& product = problem.first;
  if (product.out.column_stride != 1 || product.columns % columns_in_chunk != 0 ||
      RowMap::refuse(out_of(problem)) != nullptr) {
    return Store::elements;
  }
  return product.out.dtype == DType::float32 ? Store::float_pairs : Store::tma;
}

// The next step reads the next line of each row, so memory serves both at once.
RowMap operand_map(const RowMap::Tensor& tensor, int tile_size) {
  return RowMap::of(tensor, tile_size / halves, step_depth, RowMap::Fetch::two_lines);
}

}  // namespace

Axis batch_axis(const Problem& problem, int axis) {
  return axis < problem.batch.rank ? problem.batch.axes.at(axis) : Axis{};
}

RowMap::Tensor tensor_of(const Problem& problem, const Matrix& matrix, int64_t Offsets::*operand,
                         int64_t rows, int64_t columns) {
  const Axis outer = batch_axis(problem, 0);
  const Axis inner = batch_axis(problem, 1);
  return {.data = matrix.data,
          .batch = {outer.size, outer.stride.*operand},
          .row = {rows, rows == 1 ? 0 : matrix.row_stride},
          .head = {inner.size, inner.stride.*operand},
          .channels = static_cast<int>(columns),
          .ragged = false};
}

RowMap::Tensor a_of(const Problem& problem) {
  const Product& product = problem.first;
  return tensor_of(problem, product.a, &Offsets::a, product.rows, product.depth);
}

const Matrix& second_weights(const Product& product) {
  return product.is_gated ? product.up : product.b;
}

Arguments::Arguments(const Problem& problem, int width)
    : a(operand_map(a_of(problem), tile_rows)),
      b{operand_map(weights_of(problem, problem.first.b), width),
        operand_map(weights_of(problem, second_weights(problem.first)), width)},
      product(problem.first),
      schedule(extent_of(problem), width),
      outer_stride(batch_axis(problem, 0).stride.out),
      inner_stride(batch_axis(problem, 1).stride.out),
      steps(extent_of(problem).steps()),
      store(store_of(problem)) {
  if (store == Store::tma) out = RowMap::of(out_of(problem), piece_rows, piece_columns);
}

const char* refuse(const Problem& problem, const Device& device) {
  const Product& product = problem.first;
  const Matrix& second = second_weights(product);
  if (product.is_mixed() || product.a.dtype == DType::float32) {
    return "needs both operands to be float16, or both bfloat16";
  }
  if (clusters_of(device) == 0) return "needs two multiprocessors";
  if (problem.empty()) return nullptr;
  if (product.depth == 0) return "needs K to be at least 1";
  if (product.depth > 1 &&
      (product.a.column_stride != 1 || product.b.row_stride != 1 || second.row_stride != 1)) {
    return "needs both operands to be dense along K";
  }
  if (problem.batch.rank > 2) return "needs batch axes that fold into two";
  if (std::max({product.rows, product.columns, product.depth, problem.batch.count()}) >=
          size_limit ||
      extent_of(problem).pairs(narrow) >= size_limit) {
    return "needs M, N, K and the number of tiles to be below 2^30";
  }
  for (const RowMap::Tensor& tensor :
       {a_of(problem), weights_of(problem, product.b), weights_of(problem, second)}) {
    if (const char* reason = RowMap::refuse(tensor)) return reason;
  }
  return nullptr;
}

Extent extent_of(const Problem& problem) {
  return {.rows = static_cast<int>(problem.first.rows),
          .columns = static_cast<int>(problem.first.columns),
          .depth = static_cast<int>(problem.first.depth),
          .outer = static_cast<int>(batch_axis(problem, 0).size),
          .inner = static_cast<int>(batch_axis(problem, 1).size),
          .is_gated = problem.first.is_gated};
}

int clusters_of(const Device& device) { return device.multiprocessors / pair_blocks; }

bool pays(const Problem& problem, const Device& device) {
  if (problem.empty()) return false;
  const Extent extent = extent_of(problem);
  // Most of each tile would be padding.
  if (extent.rows <= tile_rows / 2 && extent.columns <= narrow / 2) return false;
  if (!extent.is_gated || !device.has_cublaslt) return true;

  // cuBLASLt fills idle multiprocessors by splitting K, which repays the launches of a gate in two
  // steps only if K is long.
  constexpr int short_depth = 1024;
  return extent.depth <= short_depth || 2 * extent.pairs(narrow) >= clusters_of(device);
}

Problem columns_of(const Problem& problem, int first, int count) {
  const auto skip = [&](Matrix& matrix) { matrix = matrix.shifted(matrix.offset(0, first)); };
  Problem part = problem;
  Product& product = part.first;
  product.columns = count;
  skip(product.b);
  skip(product.out);
  if (product.is_gated) skip(product.up);
  if (product.epilogue.has_bias) skip(product.epilogue.bias);
  return part;
}

}  // namespace treadle::matmul::sm90
