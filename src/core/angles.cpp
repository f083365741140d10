#include "core/angles.h"

#include <algorithm>

#include "core/error.h"

namespace treadle {
namespace {

// x's axes, counted from the last.
enum Axis : uint8_t { channel_axis = 1, head_axis, token_axis };

void check_tables(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  require_float(cos);
  require(cos.rank == 2, "cos has shape ", cos.sizes(), ", but must be [positions, pairs]");
  require_same_dtype(sin, cos);
  require_shape(sin, cos.sizes());
  const int64_t head_dim = x.shape[x.rank - channel_axis];
  require(2 * cos.shape[1] <= head_dim, "cos has ", cos.shape[1],
          " columns, one for each pair of channels, but ", x.name, " has head size ", head_dim);
}

void check_broadcast(const Tensor& x, const Tensor& positions) {
  require_dtype(positions, DType::int32);
  const auto tokens = x.sizes().first(x.rank - head_axis);
  const int missing = x.rank - head_axis - positions.rank;
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
  require(missing >= 0 && std::ranges::equal(positions.sizes(), tokens.subspan(missing), fits),
          "positions has shape ", positions.sizes(), ", which does not broadcast to ", x.name,
          "'s tokens ", tokens);
}

// Of `positions`, which has at most two axes. GPU kernels check the values themselves.
void check_values(const Tensor& positions, int64_t rows) {
  const auto* values = reinterpret_cast<const int32_t*>(positions.data);
  const auto size = [&](int axis) { return axis < positions.rank ? positions.shape[axis] : 1; };
  for (int64_t outer = 0; outer < size(0); ++outer) {
    for (int64_t inner = 0; inner < size(1); ++inner) {
      const int32_t value = values[outer * positions.stride[0] + inner * positions.stride[1]];
      require(value >= 0 && value < rows, "positions holds ", value, ", but cos has ", rows,
              " rows");
    }
  }
}

AngleTable table_of(const Tensor& table) { return {table.data, table.stride[0], table.stride[1]}; }

}  // namespace

Angles read_angles(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& positions,
                   const TensorReader& reader) {
  check_tables(x, cos, sin);
  const int64_t rows = cos.shape[0];
  if (positions) {
    check_broadcast(x, positions);
    if (reader.can_read_values()) check_values(positions, rows);
  } else {
    const int64_t tokens = x.shape[x.rank - token_axis];
    require(tokens <= rows, x.name, " has ", tokens, " tokens, but cos has only ", rows, " rows");
  }
  return {.dtype = cos.dtype,
          .cos = table_of(cos),
          .sin = table_of(sin),
          .rows = rows,
          .positions = reinterpret_cast<const int32_t*>(positions.data)};
}

Tensor token_offsets(Tensor x, const Tensor& positions) {
  x.stride.fill(0);
  if (positions) {
    const int missing = x.rank - head_axis - positions.rank;
    std::copy_n(positions.stride.begin(), positions.rank, x.stride.begin() + missing);
  } else {
    x.stride[x.rank - token_axis] = 1;
  }
  return x;
}

}  // namespace treadle
