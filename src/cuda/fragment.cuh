// A warp's 16 rows of a matrix, spread over its registers as the tensor cores lay them out.
//
// Four neighbouring lanes (a quad) share two rows: lane / 4, and the one 8 below. Of every eight
// columns, a lane holds the two from 2 * (lane % 4) on.
#pragma once

#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace treadle::cuda {

inline constexpr int fragment_rows = 16;
inline constexpr int rows_per_lane = 2;
inline constexpr int quad_size = 4;

__device__ __forceinline__ int lane_in_quad() { return static_cast<int>(threadIdx.x % quad_size); }

// Which of the warp's rows is this lane's row 0 or 1.
__device__ __forceinline__ int fragment_row(int row) {
  return static_cast<int>(threadIdx.x % warp_size / quad_size) + 8 * row;
}

// How many of the columns before `end` this lane holds in a row; negative if `end` is.
__device__ __forceinline__ int held_before(int end) {
  const int beyond_first = end - 2 * lane_in_quad();
  return 2 * (beyond_first >> 3) + min(beyond_first & 7, 2);
}

// The result of a product.
template <int columns>
struct Sums {
  static constexpr int per_row = columns / quad_size;

  // The lane's `index`th value of its row 0 or 1.
  __device__ __forceinline__ float& operator()(int row, int index) {
    return values[index / 2 * 4 + row * 2 + index % 2];
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < rows_per_lane * per_row; ++i) values[i] = 0;
  }

  __device__ __forceinline__ void scale_rows(const float (&factors)[rows_per_lane]) {
#pragma unroll
    for (int i = 0; i < rows_per_lane * per_row; ++i) values[i] *= factors[i / 2 % 2];
  }

  float values[rows_per_lane * per_row];
};

// The left side of a product: the same layout, with two columns in a register.
template <class Element, int columns>
struct Operand {
  __device__ __forceinline__ void round_from(const Sums<columns>& sums) {
#pragma unroll
    for (int i = 0; i < columns / 4; ++i) {
      pairs[i] = pack_pair<Element>(sums.values[2 * i], sums.values[2 * i + 1]);
    }
  }

  uint32_t pairs[columns / 4];
};

// Combines a lane's values of its row 0 or 1, in two chains. `reduce_quad` then finishes the row.
template <int columns, class Combine>
__device__ __forceinline__ float reduce_lane(Sums<columns>& sums, int row, Combine combine) {
  float even = sums(row, 0);
  float odd = sums(row, 1);
#pragma unroll
  for (int i = 2; i < sums.per_row; i += 2) {
    even = combine(even, sums(row, i));
    odd = combine(odd, sums(row, i + 1));
  }
  return combine(even, odd);
}

// The lanes that share a row: a quad, or where a product was transposed, the eight that have the
// same place in their quads.
enum class RowLanes { quad, column };

template <RowLanes lanes, class Combine>
__device__ __forceinline__ float reduce_row(float value, Combine combine) {
  constexpr bool is_quad = lanes == RowLanes::quad;
#pragma unroll
  for (int bit = is_quad ? 1 : quad_size; bit < (is_quad ? quad_size : warp_size); bit *= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, bit));
  }
  return value;
}

template <class Combine>
__device__ __forceinline__ float reduce_quad(float value, Combine combine) {
  return reduce_row<RowLanes::quad>(value, combine);
}

// Transposes the 4 x 4 words that a quad holds, one row to a lane.
__device__ __forceinline__ void transpose_quad(uint32_t* words) {
#pragma unroll
  for (int bit = 1; bit < quad_size; bit *= 2) {
    const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int low = 0; low < quad_size; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got = __shfl_xor_sync(all_lanes, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? got : words[low];
      words[low + bit] = upper ? words[low + bit] : got;
    }
  }
}

// Writes the first `rows` rows and `width` columns. `target` is the warp's first row; it, the
// stride and `width` are multiples of 2 elements.
template <int columns>
__device__ __forceinline__ void store_rows(Sums<columns>& sums, float* target, int64_t row_stride,
                                           int rows, int width) {
  const int own_column = 2 * lane_in_quad();
#pragma unroll
  for (int row = 0; row < rows_per_lane; ++row) {
    float* const own = target + fragment_row(row) * row_stride + own_column;
    const int end = fragment_row(row) < rows ? width - own_column : 0;
#pragma unroll
    for (int i = 0; i < sums.per_row; i += 2) {
      const float2 pair{sums(row, i), sums(row, i + 1)};
      if (4 * i < end) *reinterpret_cast<float2*>(own + 4 * i) = pair;
    }
  }
}

// Writes the first `rows` rows and `width` columns, 16 bytes to a lane. `target` is the warp's
// first row; it, the stride and `width` are multiples of 8 elements.
template <class Element, int columns>
__device__ __forceinline__ void store_rows(const Operand<Element, columns>& operand,
                                           Element* target, int64_t row_stride, int rows,
                                           int width) {
  const int own_column = 8 * lane_in_quad();
#pragma unroll
  for (int row = 0; row < rows_per_lane; ++row) {
    Element* const own = target + fragment_row(row) * row_stride + own_column;
    const int end = fragment_row(row) < rows ? width - own_column : 0;
#pragma unroll
    for (int column = 0; column < columns; column += 8 * quad_size) {
      const uint32_t* pairs = operand.pairs + column / 4 + row;
      uint32_t words[] = {pairs[0], pairs[2], pairs[4], pairs[6]};
      transpose_quad(words);
      if (column < end) {
        __stcs(reinterpret_cast<uint4*>(own + column), {words[0], words[1], words[2], words[3]});
      }
    }
  }
}

}  // namespace treadle::cuda
