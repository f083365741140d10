// The row that serves any call on GGUF weights: it expands them to x's dtype, piece by piece, for
// the dense kernels.
#include "quantized/cuda/operands.h"
#include "quantized/cuda/pieces.h"
#include "quantized/kernels.h"

namespace treadle::quantized {
namespace {

const char* refuse(const Problem& problem, const Device& /*device*/) {
  return refuse_gguf(problem.weight);
}

size_t workspace(const Problem& problem, const Device& device) {
  return workspace_in_pieces(dense_of(problem), device);
}

void run(const Problem& problem, const Launch& launch) {
  const auto expand = [&](int projection, int64_t first, int64_t columns, const Matrix& target) {
    Weight piece = problem.projection(projection);
    piece.data = piece.row(first);
    piece.columns = columns;
    dequantize::cuda_gguf.run({.weight = piece, .out = target.transposed()}, launch);
  };
  multiply_in_pieces(dense_of(problem), expand, launch);
}

}  // namespace

constinit const Kernel<Problem> cuda_gguf_expanded{.name = "cuda_gguf_expanded",
                                                   .target = Target::cuda,
                                                   .refuse = refuse,
                                                   .workspace = workspace,
                                                   .run = run};

}  // namespace treadle::quantized
