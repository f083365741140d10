// A problem restated as a simpler product between passes over memory. Plain host code.
#pragma once

#include <optional>

#include "core/loops.h"
#include "matmul/cuda/steps.h"

namespace treadle::matmul {

// target = epilogue(source), element by element.
struct Pass {
  enum Operand : uint8_t { target_operand, source_operand, bias_operand, operand_count };

  std::byte* target = nullptr;
  const std::byte* source = nullptr;
  DType target_dtype = DType::float32;
  DType source_dtype = DType::float32;
  Epilogue epilogue;  // whose bias moves by the loops' strides
  Loops<operand_count> loops;
};

struct StagedPlan {
  // Without a workspace, it has the right sizes and alignments but cannot be run.
  StagedPlan(const Problem& problem, const Device& device, void* workspace = nullptr);

  const char* refusal = nullptr;  // if set, nothing else is
  Arena arena;
  std::optional<Pass> conversion;  // gives an operand its partner's dtype
  Problem inner;
  std::optional<Pass> finish;  // takes float32 sums to out
};

}  // namespace treadle::matmul
