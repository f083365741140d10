// A valid call of `rope` or `rope_backward`: pairs of channels to turn, and others to copy.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/angles.h"
#include "core/dtype.h"
#include "core/loops.h"

namespace treadle::rope {

// The last two are not tensors: they count tokens (in `positions`, if it is given) and pairs.
enum Operand : uint8_t { out_operand, x_operand, token_operand, pair_operand, operand_count };

// The channels beyond the pairs. There are none to copy when `out` is x.
struct Rest {
  std::byte* out = nullptr;
  const std::byte* x = nullptr;
  Loops<2> loops;
};

struct Problem {
  DType dtype = DType::float32;
  bool interleaved = false;
  bool reversed = false;     // turns by the opposite angles
  std::byte* out = nullptr;  // may be `x`
  const std::byte* x = nullptr;
  Loops<operand_count> pairs;  // a row is one head's pairs; offsets are of their first channels
  Offsets<2> partner{};        // from a pair's first channel to its second
  Angles angles;
  Rest rest;

  bool empty() const { return pairs.elements() == 0 && rest.loops.elements() == 0; }
};

}  // namespace treadle::rope
