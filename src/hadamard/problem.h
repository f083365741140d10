// A valid call of `hadamard` or `hadamard_pair`.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/loops.h"

namespace treadle::hadamard {

inline constexpr int max_block = 1024;

enum Operand : uint8_t { out_operand, x_operand, operand_count };

// `pre` or `post`: one factor for each column.
struct Factors {
  const std::byte* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::float32;
  bool present = false;
};

// One tensor's transform. Each row of `loops` is a whole number of blocks.
struct Part {
  std::byte* out = nullptr;  // may be `x`
  const std::byte* x = nullptr;
  Factors pre;
  Factors post;
  Loops<operand_count> loops;
};

// scale / sqrt(block), as two factors around the butterflies. The first is a power of two from
// 1 / max_block to 1, so sums that would be exact stay exact, yet none overflows unless a result
// does.
struct Scaling {
  float before = 1;
  float after = 1;
};

struct Problem {
  DType dtype = DType::float32;
  int block = 1;
  Scaling scaling;
  std::array<Part, 2> parts;  // either may be empty

  bool empty() const { return parts[0].loops.elements() == 0 && parts[1].loops.elements() == 0; }
};

}  // namespace treadle::hadamard
