#include "quantized/cuda/pieces.h"

#include <algorithm>

#include "cuda/walk.h"
#include "matmul/cuda/steps.h"

namespace treadle::quantized {
namespace {

// In elements: what keeps every line of a piece aligned.
int64_t aligned(int64_t length, const matmul::Product& product) {
  return round_up(length, cuda::widest_access / size_of(product.b.dtype));
}

// Of both projections.
int64_t bytes_of(int64_t columns, const matmul::Product& product) {
  return aligned(columns, product) * aligned(product.depth, product) * size_of(product.b.dtype) *
         product.projections();
}

int64_t room_for_piece(const matmul::Product& product, int64_t piece_bytes) {
  return std::min(bytes_of(product.columns, product),
                  std::max(piece_bytes, bytes_of(piece_step, product)));
}

// The fewest pieces that fit, of nearly equal widths.
int64_t piece_columns(const matmul::Product& product, int64_t room) {
  if (bytes_of(product.columns, product) <= room) return product.columns;
  const int64_t steps = ceil_div(product.columns, piece_step);
  const int64_t pieces = ceil_div(steps, room / bytes_of(piece_step, product));
  return ceil_div(steps, pieces) * piece_step;
}

// The product for some of the columns. Its weights are the halves of one matrix, at `data`.
matmul::Problem piece_of(matmul::Problem problem, int64_t first, int64_t columns, std::byte* data) {
  matmul::Product& product = problem.first;
  const DType dtype = product.b.dtype;
  product.b = product.b.column_stride == 1
                  ? Matrix{data, dtype, aligned(columns, product) * product.projections(), 1}
                  : Matrix{data, dtype, 1, aligned(product.depth, product)};
  if (product.is_gated) {
    product.up = product.b.shifted(product.b.offset(0, aligned(columns, product)));
  }
  product.columns = columns;
  product.out = product.out.shifted(product.out.offset(0, first));
  Matrix& bias = product.epilogue.bias;
  bias = bias.shifted(bias.offset(0, first));
  return problem;
}

std::byte* take_bytes(matmul::Arena& arena, int64_t bytes) {
  matmul::Batch none;
  return arena.take(DType::uint8, 1, bytes, none, &matmul::Offsets::b).data;
}

}  // namespace

// No piece needs more for its product than the whole would.
size_t workspace_in_pieces(const matmul::Problem& dense, const Device& device,
                           int64_t piece_bytes) {
  matmul::Arena arena;
  std::byte* const data = take_bytes(arena, room_for_piece(dense.first, piece_bytes));
  return arena.bytes() +
         matmul::workspace_to_multiply(piece_of(dense, 0, dense.first.columns, data), device);
}

void multiply_in_pieces(const matmul::Problem& dense, const Expand& expand, const Launch& launch,
                        int64_t piece_bytes) {
  const matmul::Product& whole = dense.first;
  const int64_t room = room_for_piece(whole, piece_bytes);
  matmul::Arena arena(launch.workspace);
  std::byte* const data = take_bytes(arena, room);
  const int64_t width = piece_columns(whole, room);
  for (int64_t first = 0; first < whole.columns; first += width) {
    const int64_t columns = std::min(width, whole.columns - first);
    const matmul::Problem piece = piece_of(dense, first, columns, data);
    expand(0, first, columns, piece.first.b);
    if (whole.is_gated) expand(1, first, columns, piece.first.up);
    matmul::multiply(piece, arena.rest_of(launch));
  }
}

}  // namespace treadle::quantized
