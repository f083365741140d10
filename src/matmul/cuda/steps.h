// For table rows that work in steps, and hand a simpler product to another row. Plain host code.
#pragma once

#include <cstddef>

#include "core/kernel.h"
#include "matmul/problem.h"

namespace treadle::matmul {

// Cuts a step's intermediates from the front of a workspace. With none, it only counts their bytes.
class Arena {
 public:
  explicit Arena(void* workspace = nullptr) : start_(reinterpret_cast<uintptr_t>(workspace)) {}

  // Room for one tensor's matrices, each with dense and aligned rows. It sets the batch's strides
  // for that tensor, except that with `keeps_repeats` those of 0 stay.
  Matrix take(DType dtype, int64_t rows, int64_t columns, Batch& batch, int64_t Offsets::*tensor,
              bool keeps_repeats = false);

  size_t bytes() const { return bytes_; }

  // The launch for a step, whose workspace is what is left.
  Launch rest_of(const Launch& launch) const;

 private:
  uintptr_t start_;
  size_t bytes_ = 0;
};

// The kernel that `matmul` or `gated_linear` would choose once the problem is folded, workspace
// that is enough for any choice, and the call itself.
const Kernel<Problem>& kernel_to_multiply(const Problem& problem, const Device& device);
size_t workspace_to_multiply(const Problem& problem, const Device& device);
void multiply(const Problem& problem, const Launch& launch);

}  // namespace treadle::matmul
