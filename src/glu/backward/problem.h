// A valid call of `glu_backward` or `gated_backward`, over five strided views.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/activation.h"
#include "core/dtype.h"
#include "core/loops.h"

namespace treadle::glu::backward {

enum Operand : uint8_t {
  d_gate_operand,
  d_value_operand,
  d_out_operand,
  gate_operand,
  value_operand,
  operand_count
};

// Without a value, which then counts as 1, the gate's views stand in for it and for its gradient.
struct Arrays {
  std::byte* d_gate = nullptr;
  std::byte* d_value = nullptr;
  const std::byte* d_out = nullptr;
  const std::byte* gate = nullptr;
  const std::byte* value = nullptr;

  Arrays from(const Offsets<operand_count>& offsets, int bytes) const {
    return {d_gate + offsets[d_gate_operand] * bytes, d_value + offsets[d_value_operand] * bytes,
            d_out + offsets[d_out_operand] * bytes, gate + offsets[gate_operand] * bytes,
            value + offsets[value_operand] * bytes};
  }
};

struct Problem {
  DType dtype = DType::float32;
  Gating gating;
  bool has_value = true;
  Arrays arrays;
  Loops<operand_count> loops;

  bool empty() const { return loops.elements() == 0; }

  bool has_dense_rows() const {
    return std::ranges::all_of(loops.loop[0].stride, [](int64_t stride) { return stride == 1; });
  }

  // Whether d_out's rows are dense, and gates and values alternate, as do their gradients.
  bool is_interleaved() const {
    return has_value && loops.column_stride(d_out_operand) == 1 &&
           alternate(gate_operand, arrays.gate, value_operand, arrays.value) &&
           alternate(d_gate_operand, arrays.d_gate, d_value_operand, arrays.d_value);
  }

 private:
  // A plan may lack the addresses.
  bool alternate(Operand even, const std::byte* evens, Operand odd, const std::byte* odds) const {
    return (evens == nullptr || odds - evens == size_of(dtype)) && loops.column_stride(even) == 2 &&
           std::ranges::all_of(
               loops.loop, [&](const auto& loop) { return loop.stride[even] == loop.stride[odd]; });
  }
};

}  // namespace treadle::glu::backward
