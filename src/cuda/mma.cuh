// A warp's products of tiles with mma.sync. The warp holds `strips` fragments of 16 rows, which
// share every read of the right side from shared memory.
#pragma once

#include <cstdint>

#include "cuda/fragment.cuh"
#include "cuda/instructions.cuh"
#include "cuda/swizzle.h"

namespace treadle::cuda {

// The side of the square that a warp reads from a tile at once, and the depth of one mma.
inline constexpr int square_side = 16;

template <class Element>
using Square = Operand<Element, square_side>;

// In which order the four 8 x 8 quarters of a square arrive.
enum class Quarters { down_first, across_first };

// Reads the squares of a tile from one of its rows and columns on. That column shares no bit with
// any that `load` is given. The tile is aligned to 128 bytes.
template <class Tile, Quarters order = Quarters::down_first, bool transposed = false>
class Squares {
 public:
  __device__ __forceinline__ explicit Squares(const Tile& tile, int first_row = 0,
                                              int first_column = 0) {
    const uint32_t odd = threadIdx.x & 8;
    const uint32_t late = threadIdx.x / 2 & 8;
    const uint32_t row = threadIdx.x % 8 + (order == Quarters::down_first ? odd : late);
    const uint32_t own = Tile::offset(row, order == Quarters::down_first ? late : odd);
    own_ = shared_address(&tile) + Tile::moved(own, first_row, first_column);
  }

  // `row` and `column` are multiples of the side.
  template <class Element>
  __device__ __forceinline__ Square<Element> load(int row, int column) const {
    Square<Element> square;
    load_matrices<transposed>(square.pairs, Tile::moved(own_, row, column));
    return square;
  }

 private:
  uint32_t own_;
};

// Reads a warp's rows of a tile, from `first_row` on.
template <class Element, int rows, int columns>
__device__ __forceinline__ void load_operand(Operand<Element, columns>& operand,
                                             const SwizzledTile<rows, columns>& tile,
                                             int first_row) {
  const Squares squares(tile, first_row);
#pragma unroll
  for (int column = 0; column < columns; column += square_side) {
    const auto square = squares.template load<Element>(0, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) operand.pairs[column / 4 + i] = square.pairs[i];
  }
}

// The square of a fragment from `column` on, which is a multiple of the side.
template <class Element, int columns>
__device__ __forceinline__ Square<Element> square_of(const Operand<Element, columns>& operand,
                                                     int column) {
  const uint32_t* pairs = operand.pairs + column / 4;
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <int columns>
__device__ __forceinline__ Sums<square_side> square_of(const Sums<columns>& sums, int column) {
  Sums<square_side> square;
#pragma unroll
  for (int i = 0; i < square_side / 2; ++i) square.values[i] = sums.values[column / 2 + i];
  return square;
}

// How the right side of a product lies in its tile.
enum class Right { as_is, transposed };

// sums += a * b, or a * transpose(b). `a(strip, column)` gives a `Square` of the left side, and is
// called once for each, just before its products.
template <class Element, Right right, int width, int strips, class Left, class Tile>
__device__ __forceinline__ void add_product(Sums<width> (&sums)[strips], const Left& a,
                                            const Tile& b) {
  constexpr bool as_is = right == Right::as_is;
  static_assert(width == (as_is ? Tile::columns : Tile::rows));
  constexpr int depth = as_is ? Tile::rows : Tile::columns;

  // The tensor cores take the right side by columns.
  const Squares<Tile, as_is ? Quarters::down_first : Quarters::across_first, as_is> squares(b);
#pragma unroll
  for (int k = 0; k < depth; k += square_side) {
    Square<Element> left[strips];
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) left[strip] = a(strip, k);

#pragma unroll
    for (int column = 0; column < width; column += square_side) {
      const auto square = squares.template load<Element>(as_is ? k : column, as_is ? column : k);
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        float* const values = sums[strip].values + column / 2;
        multiply_add<Element>(values, left[strip].pairs, square.pairs);
        multiply_add<Element>(values + 4, left[strip].pairs, square.pairs + 2);
      }
    }
  }
}

}  // namespace treadle::cuda
