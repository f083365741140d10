#include "matmul/cuda/staged_plan.h"

#include <utility>

#include "matmul/cuda/gemm_plan.h"

namespace treadle::matmul {
namespace {

// A pass over one matrix, to which the batch's loops are still to be added.
Pass pass_of(const Matrix& target, const Matrix& source, int64_t rows, int64_t columns,
             const Epilogue& epilogue = {}) {
  const Matrix& bias = epilogue.bias;
  Pass pass{target.data, source.data, target.dtype, source.dtype, epilogue, {.depth = 2}};
  pass.loops.loop[0] = {columns, {target.column_stride, source.column_stride, bias.column_stride}};
  pass.loops.loop[1] = {rows, {target.row_stride, source.row_stride, bias.row_stride}};
  return pass;
}

// Gives the pass a loop for each batch axis on which the tensor does not repeat.
void add_batch(Pass& pass, const Batch& of_target, const Batch& of_source,
               int64_t Offsets::*tensor) {
  for (int index = of_target.rank - 1; index >= 0; --index) {
    const auto& [size, stride] = of_target.axes[index];
    if (stride.*tensor == 0) continue;
    pass.loops.loop.at(pass.loops.depth++) = {
        size, {stride.*tensor, of_source.axes[index].stride.*tensor, 0}};
  }
}

// Replaces a [rows, columns] operand with a copy in `dtype`, which keeps its dense axis.
Pass convert(Matrix& operand, int64_t rows, int64_t columns, DType dtype, Batch& batch,
             int64_t Offsets::*tensor, Arena& arena) {
  const bool is_transposed = operand.has_dense_columns();
  if (is_transposed) std::swap(rows, columns);
  const Batch of_source = batch;
  const Matrix copy = arena.take(dtype, rows, columns, batch, tensor, /*keeps_repeats=*/true);
  Pass pass = pass_of(copy, is_transposed ? operand.transposed() : operand, rows, columns);
  add_batch(pass, batch, of_source, tensor);
  operand = is_transposed ? copy.transposed() : copy;
  return pass;
}

// Leaves the problem only its sums, which go to the workspace.
Pass defer_epilogue(Problem& problem, Arena& arena) {
  Product& product = problem.first;
  const Batch of_out = problem.batch;
  const Matrix sums =
      arena.take(DType::float32, product.rows, product.columns, problem.batch, &Offsets::out);
  Pass pass = pass_of(product.out, sums, product.rows, product.columns, product.epilogue);
  add_batch(pass, of_out, problem.batch, &Offsets::out);
  product.out = sums;
  product.epilogue = {};
  return pass;
}

}  // namespace

StagedPlan::StagedPlan(const Problem& problem, const Device& device, void* workspace)
    : arena(workspace),
      inner(problem.first.out.has_dense_columns() ? problem.transposed() : problem) {
  Product& product = inner.first;
  const DType dtype = product.common_dtype();

  // Our own kernels have every epilogue and widen as they read, so only cuBLASLt needs those steps.
  const bool converts = product.is_mixed() && (device.has_cublaslt || dtype != DType::float32);
  const bool narrows_out = size_of(product.out.dtype) < size_of(dtype);
  const bool finishes = device.has_cublaslt && (narrows_out || refuse_epilogue(product) != nullptr);
  if (!converts && !finishes) {
    refusal = "needs an operand to convert, or an epilogue that cuBLASLt lacks";
    return;
  }
  if (inner.batch.rank + 2 > max_rank) {
    static_assert(max_rank == 8);
    refusal = "needs at most 6 batch axes after folding";
    return;
  }

  if (product.a.dtype != dtype) {
    conversion =
        convert(product.a, product.rows, product.depth, dtype, inner.batch, &Offsets::a, arena);
  } else if (product.b.dtype != dtype) {
    conversion =
        convert(product.b, product.depth, product.columns, dtype, inner.batch, &Offsets::b, arena);
  }
  if (product.precision == Precision::narrow) product.precision = Precision::exact;
  if (finishes) finish = defer_epilogue(inner, arena);
}

}  // namespace treadle::matmul
