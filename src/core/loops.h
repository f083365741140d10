// A walk over several strided tensors of one shape, in as few nested loops as their layouts allow.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "core/integer.h"
#include "core/tensor.h"

namespace treadle {

// One number for each tensor of a walk, in elements.
template <size_t operands>
using Offsets = std::array<int64_t, operands>;

template <size_t operands>
struct Loop {
  int64_t size = 0;
  Offsets<operands> stride{};
};

// The innermost loop is called a row, and its steps are columns.
template <size_t operands>
struct Loops {
  int depth = 1;
  std::array<Loop<operands>, max_rank> loop{};  // innermost first

  TREADLE_HOST_DEVICE int64_t columns() const { return loop[0].size; }
  TREADLE_HOST_DEVICE int64_t column_stride(int operand) const { return loop[0].stride[operand]; }

  TREADLE_HOST_DEVICE int64_t rows() const {
    int64_t count = 1;
    for (int level = 1; level < depth; ++level) count *= loop[level].size;
    return count;
  }

  TREADLE_HOST_DEVICE int64_t elements() const { return rows() * columns(); }

  // Whether every row of an operand starts a multiple of `step` elements from its first.
  bool has_rows_aligned(int operand, int64_t step) const {
    return std::all_of(loop.begin() + 1, loop.begin() + depth,
                       [&](const auto& outer) { return outer.stride[operand] % step == 0; });
  }
};

// What an operation needs of its tensors' last axis.
enum class LastAxis : uint8_t {
  anywhere,
  innermost,  // a row is one or more whole runs of it
  is_row,
};

// Orders the axes by the first tensor's strides, and joins those that all tensors cross evenly.
template <size_t operands>
Loops<operands> merge_axes(const std::array<const Tensor*, operands>& tensors, LastAxis last_axis) {
  const Tensor& first = *tensors[0];
  std::array<Loop<operands>, max_rank> axes{};
  int count = 0;
  const int pinned = last_axis == LastAxis::anywhere ? 0 : 1;
  for (int axis = first.rank - 1; axis >= 0; --axis) {
    if (first.shape[axis] == 1 && count >= pinned) continue;
    int at = count++;
    for (; at > pinned && std::abs(axes[at - 1].stride[0]) > std::abs(first.stride[axis]); --at) {
      axes[at] = axes[at - 1];
    }
    axes[at].size = first.shape[axis];
    for (size_t operand = 0; operand < operands; ++operand) {
      axes[at].stride[operand] = tensors[operand]->stride[axis];
    }
  }

  Loops<operands> loops{.loop = {axes[0]}};
  if (count == 0 || axes[0].size == 1) {
    loops.loop[0].size = 1;
    loops.loop[0].stride.fill(1);
  }
  for (int at = 1; at < count; ++at) {
    Loop<operands>& inner = loops.loop[loops.depth - 1];
    bool joins = at > 1 || last_axis != LastAxis::is_row;
    for (size_t operand = 0; operand < operands; ++operand) {
      joins = joins && axes[at].stride[operand] == inner.stride[operand] * inner.size;
    }
    if (joins) {
      inner.size *= axes[at].size;
    } else {
      loops.loop[loops.depth++] = axes[at];
    }
  }
  return loops;
}

}  // namespace treadle
