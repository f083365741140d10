// A valid call of `glu` or `gated`: out = activation(gate) * value over three strided views.
#pragma once

#include <cstddef>

#include "core/activation.h"
#include "core/dtype.h"
#include "core/loops.h"

namespace treadle::glu {

enum Operand : uint8_t { out_operand, gate_operand, value_operand, operand_count };

struct Problem {
  DType dtype = DType::float32;
  Gating gating;
  std::byte* out = nullptr;  // may be `gate` or `value`
  const std::byte* gate = nullptr;
  const std::byte* value = nullptr;
  Loops<operand_count> loops;

  bool empty() const { return loops.elements() == 0; }

  // Whether each row of the inputs is one run of memory: gate, value, gate, value...
  bool is_interleaved() const {
    return value - gate == size_of(dtype) && loops.column_stride(gate_operand) == 2 &&
           std::ranges::all_of(loops.loop, [](const auto& loop) {
             return loop.stride[gate_operand] == loop.stride[value_operand];
           });
  }
};

}  // namespace treadle::glu
