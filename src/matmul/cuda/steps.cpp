#include "matmul/cuda/steps.h"

#include <algorithm>

#include "cuda/walk.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

Problem folded(Problem problem) {
  problem.fold();
  return problem;
}

KernelTable<Problem> table_for(const Problem& problem) {
  return problem.first.is_gated ? gated_kernels() : kernels();
}

}  // namespace

Matrix Arena::take(DType dtype, int64_t rows, int64_t columns, Batch& batch,
                   int64_t Offsets::*tensor, bool keeps_repeats) {
  // Operands with strides of 0 can describe more than any memory holds.
  constexpr int64_t most_elements = int64_t{1} << 56;
  const auto times = [](int64_t elements, int64_t count) {
    return count > 0 && elements > most_elements / count ? most_elements : elements * count;
  };
  const int64_t pitch = round_up(columns, cuda::widest_access / size_of(dtype));
  int64_t elements = times(pitch, rows);
  for (int index = batch.rank - 1; index >= 0; --index) {
    Axis& axis = batch.axes[index];
    if (keeps_repeats && axis.stride.*tensor == 0) continue;
    axis.stride.*tensor = elements;
    elements = times(elements, axis.size);
  }
  // A plan has no workspace, but its matrices are offset, which null may not be.
  const uintptr_t start = std::max<uintptr_t>(start_, workspace_alignment);
  const Matrix matrix{reinterpret_cast<std::byte*>(start + bytes_), dtype, pitch, 1};
  bytes_ += round_up(static_cast<size_t>(elements * size_of(dtype)), workspace_alignment);
  return matrix;
}

Launch Arena::rest_of(const Launch& launch) const {
  return {launch.context, launch.stream, static_cast<std::byte*>(launch.workspace) + bytes_,
          launch.workspace_bytes - bytes_};
}

const Kernel<Problem>& kernel_to_multiply(const Problem& problem, const Device& device) {
  return select_kernel(table_for(problem), folded(problem), device, nullptr);
}

size_t workspace_to_multiply(const Problem& problem, const Device& device) {
  const Problem simplest = folded(problem);
  size_t bytes = 0;
  for (const Kernel<Problem>* kernel : table_for(problem)) {
    if (device.refuse(kernel->target) != nullptr) continue;
    bytes = std::max(bytes, kernel->workspace_bytes(simplest, device));
  }
  return bytes;
}

void multiply(const Problem& problem, const Launch& launch) {
  kernel_to_multiply(problem, launch.device()).run(folded(problem), launch);
}

}  // namespace treadle::matmul
