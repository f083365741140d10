// The batch axes of a matmul, as strides alone: a matrix that repeats has stride 0.
#pragma once

#include <array>
#include <cstdint>

#include "core/integer.h"
#include "treadle/treadle.h"

namespace treadle::matmul {

// A distance in each of the three tensors, in elements.
struct Offsets {
  int64_t a = 0;
  int64_t b = 0;
  int64_t out = 0;

  TREADLE_HOST_DEVICE constexpr Offsets operator+(const Offsets& other) const {
    return {a + other.a, b + other.b, out + other.out};
  }
  TREADLE_HOST_DEVICE constexpr Offsets operator*(int64_t steps) const {
    return {a * steps, b * steps, out * steps};
  }
  bool operator==(const Offsets&) const = default;
};

struct Axis {
  int64_t size = 1;
  Offsets stride;

  bool operator==(const Axis&) const = default;
};

struct Batch {
  // A caller's axis becomes two where one side repeats in runs.
  static constexpr int max_axes = 2 * (TREADLE_MAX_RANK - 2);

  int rank = 0;
  std::array<Axis, max_axes> axes{};  // outermost first

  TREADLE_HOST_DEVICE constexpr int64_t count() const {
    int64_t matrices = 1;
    for (int axis = 0; axis < rank; ++axis) matrices *= axes[axis].size;
    return matrices;
  }

  // Where product number `index` starts.
  TREADLE_HOST_DEVICE constexpr Offsets offsets(int64_t index) const {
    Offsets start;
    for (int axis = rank - 1; axis > 0; --axis) {
      start = start + axes[axis].stride * (index % axes[axis].size);
      index /= axes[axis].size;
    }
    return start + axes[0].stride * index;
  }

  // Adds an innermost axis, unless its size is 1.
  void push(const Axis& axis);

  // Adds a caller's axis, on which a has `a_size` matrices and b has `b_size`. One divides the
  // other, and neither is 0.
  void push_runs(int64_t a_size, int64_t b_size, const Offsets& stride);

  Axis remove(int axis);
};

}  // namespace treadle::matmul
