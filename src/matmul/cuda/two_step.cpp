// The row of `gated_linear` that serves any call: matmul's best kernel writes both projections to
// the workspace, in out's dtype, and the best kernel of `gated` joins them.
#include <algorithm>
#include <cstdlib>

#include "cuda/walk.h"
#include "glu/kernels.h"
#include "matmul/cuda/steps.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

// Where up's projection starts, if it has a product of its own.
int64_t aligned_columns(const Product& product) {
  return round_up(product.columns, cuda::widest_access / size_of(product.out.dtype));
}

// x @ b, into rows that have room for both projections.
Problem projection_of(const Problem& problem, Arena& arena) {
  Problem projection = problem;
  Product& product = projection.first;
  product.out = arena.take(product.out.dtype, product.rows, 2 * aligned_columns(product),
                           projection.batch, &Offsets::out);
  product.is_gated = false;
  product.epilogue = {};
  return projection;
}

// Where the gates and the values lie in those rows.
struct Projected {
  Matrix gate;
  Matrix value;
};

// One product if the weights are the halves of one matrix or its alternate columns, else two.
Projected project(const Product& gated, Problem projection, const Launch& launch) {
  Product& product = projection.first;
  const Matrix& b = gated.b;
  const Matrix& up = gated.up;
  const int64_t bytes_apart =
      reinterpret_cast<intptr_t>(up.data) - reinterpret_cast<intptr_t>(b.data);
  const int64_t column_bytes = b.column_stride * size_of(b.dtype);
  const bool are_alike = up.row_stride == b.row_stride && up.column_stride == b.column_stride;
  const bool are_halves = std::abs(bytes_apart) == gated.columns * column_bytes;
  const bool alternate = 2 * std::abs(bytes_apart) == column_bytes && b.column_stride % 2 == 0;

  Matrix first = product.out;
  if (!are_alike || !(are_halves || alternate)) {
    multiply(projection, launch);
    product.b = up;
    product.out = first.shifted(aligned_columns(gated));
    multiply(projection, launch);
    return {first, product.out};
  }

  const bool gate_is_first = bytes_apart >= 0;
  product.columns *= 2;
  product.b = gate_is_first ? b : up;
  if (!are_halves) {
    product.b.column_stride /= 2;
    first.column_stride = 2;
  }
  multiply(projection, launch);
  const Matrix second = first.shifted(are_halves ? gated.columns : 1);
  return gate_is_first ? Projected{first, second} : Projected{second, first};
}

glu::Problem gate_of(const Problem& problem, const Batch& projected_batch, const Projected& from) {
  const Product& product = problem.first;
  glu::Problem gate{.dtype = product.out.dtype,
                    .gating = product.epilogue.gating,
                    .out = product.out.data,
                    .gate = from.gate.data,
                    .value = from.value.data,
                    .loops = {.depth = 0}};
  const auto add_loop = [&](int64_t size, int64_t out_stride, int64_t stride) {
    static_assert(glu::out_operand == 0);
    gate.loops.loop.at(gate.loops.depth++) = {size, {out_stride, stride, stride}};
  };
  add_loop(product.columns, product.out.column_stride, from.gate.column_stride);
  if (product.rows > 1) add_loop(product.rows, product.out.row_stride, from.gate.row_stride);
  for (int index = problem.batch.rank - 1; index >= 0; --index) {
    const Axis& axis = problem.batch.axes[index];
    add_loop(axis.size, axis.stride.out, projected_batch.axes[index].stride.out);
  }
  return gate;
}

// A plan has no addresses, so it cannot tell whether there will be one product or two.
size_t workspace(const Problem& problem, const Device& device) {
  Arena arena;
  Problem projection = projection_of(problem, arena);
  const size_t for_one_weight = workspace_to_multiply(projection, device);
  projection.first.columns *= 2;
  return arena.bytes() + std::max(for_one_weight, workspace_to_multiply(projection, device));
}

void run(const Problem& problem, const Launch& launch) {
  Arena arena(launch.workspace);
  const Problem projection = projection_of(problem, arena);
  const Launch rest = arena.rest_of(launch);
  const glu::Problem gate =
      gate_of(problem, projection.batch, project(problem.first, projection, rest));
  select_kernel(glu::kernels(), gate, launch.device(), nullptr).run(gate, rest);
}

}  // namespace

constinit const Kernel<Problem> cuda_two_step{
    .name = "cuda_two_step", .target = Target::cuda, .workspace = workspace, .run = run};

}  // namespace treadle::matmul
