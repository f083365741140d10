// A valid call of `merge_attention`. Plain data, which GPU kernels take by value.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/dtype.h"
#include "core/loops.h"

namespace treadle::merge {

inline constexpr int max_parts = TREADLE_MAX_PARTS;

// An element's index along each axis of `out`, the innermost first.
enum Axis : uint8_t { channel_axis, head_axis, row_axis, batch_axis, axis_count };
using Index = Offsets<axis_count>;

struct View {
  std::byte* data = nullptr;
  Index stride{};  // in elements

  TREADLE_HOST_DEVICE int64_t offset(const Index& index) const {
    int64_t sum = 0;
    for (int axis = 0; axis < axis_count; ++axis) sum += index[axis] * stride[axis];
    return sum;
  }
};

// One result of attention.
struct Part {
  View out;
  View lse;  // float32, with a channel stride of 0
  DType dtype = DType::float32;

  TREADLE_HOST_DEVICE std::byte* out_at(const Index& index) const {
    return out.data + out.offset(index) * size_of(dtype);
  }

  TREADLE_HOST_DEVICE float& lse_at(const Index& index) const {
    return reinterpret_cast<float*>(lse.data)[lse.offset(index)];
  }
};

inline constexpr float no_keys = -std::numeric_limits<float>::infinity();

struct Problem {
  Index shape{};
  Part result;  // its lse has null data if it is not wanted
  int count = 0;
  std::array<Part, max_parts> parts{};

  // A walk whose offsets are an `Index`.
  Loops<axis_count> indices() const {
    Loops<axis_count> loops{.depth = axis_count};
    for (int axis = 0; axis < axis_count; ++axis) {
      loops.loop[axis].size = shape[axis];
      loops.loop[axis].stride[axis] = 1;
    }
    return loops;
  }

  bool empty() const { return indices().elements() == 0; }

  TREADLE_HOST_DEVICE float largest_lse(const Index& index) const {
    float top = no_keys;
    for (int at = 0; at < count; ++at) {
      const float lse = parts[at].lse_at(index);
      top = lse > top ? lse : top;
    }
    return top;
  }

  // Calls `add(part, weight)` for each part in which the row saw a key, and writes the row's lse if
  // `index` is its first channel. Returns the factor that normalises the weights.
  template <class Add>
  TREADLE_HOST_DEVICE float weigh(const Index& index, const Add& add) const {
    const float top = largest_lse(index);
    float sum = 0;
    for (int at = 0; at < count; ++at) {
      const float lse = parts[at].lse_at(index);
      if (lse == no_keys) continue;
      const float weight = expf(lse - top);
      sum += weight;
      add(parts[at], weight);
    }
    if (result.lse.data != nullptr && index[channel_axis] == 0) {
      result.lse_at(index) = top + logf(sum);
    }
    return sum == 0 ? 0 : 1 / sum;
  }
};

}  // namespace treadle::merge
