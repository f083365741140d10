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

// In which order the four 8 x 8 quarters of a square arrive.
enum class Quarters { down_first, across_first };

// Reads the square at [row, column]: both are multiples of its side.
template <Quarters order, bool transposed, class Tile>
__device__ __forceinline__ void load_square(uint32_t* words, const Tile& tile, int row,
                                            int column) {
  const uint32_t odd = threadIdx.x & 8;
  const uint32_t late = threadIdx.x / 2 & 8;
  const uint32_t own = order == Quarters::down_first ? Tile::offset(threadIdx.x % 8 + odd, late)
                                                     : Tile::offset(threadIdx.x % 8 + late, odd);
  load_matrices<transposed>(words, shared_address(&tile) + Tile::moved(own, row, column));
}

// Reads a warp's rows of a tile, from `first_row` on.
template <class Element, int rows, int columns>
__device__ __forceinline__ void load_operand(Operand<Element, columns>& operand,
                                             const SwizzledTile<rows, columns>& tile,
                                             int first_row) {
#pragma unroll
  for (int column = 0; column < columns; column += square_side) {
    load_square<Quarters::down_first, false>(operand.pairs + column / 4, tile, first_row, column);
  }
}

// A left side that stays in shared memory: a tile's rows from `first_row` on.
template <class Tile>
struct TileRows {
  const Tile& tile;
  int first_row;
};

// One square of the left side, from `column` on.
template <class Tile>
__device__ __forceinline__ void take_square(uint32_t (&words)[4], const TileRows<Tile>& a,
                                            int strip, int column) {
  load_square<Quarters::down_first, false>(words, a.tile, a.first_row + strip * fragment_rows,
                                           column);
}

template <class Element, int columns>
__device__ __forceinline__ void take_square(uint32_t (&words)[4],
                                            const Operand<Element, columns>* a, int strip,
                                            int column) {
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = a[strip].pairs[column / 4 + i];
}

// How the right side of a product lies in its tile.
enum class Right { as_is, transposed };

// sums += a * b, or a * transpose(b). `a` is an `Operand` for each strip, or `TileRows`.
template <class Element, Right right, int width, int strips, class Left, class Tile>
__device__ __forceinline__ void add_product(Sums<width> (&sums)[strips], const Left& a,
                                            const Tile& b) {
  static_assert(width == (right == Right::as_is ? Tile::columns : Tile::rows));
  constexpr int depth = right == Right::as_is ? Tile::rows : Tile::columns;
#pragma unroll
  for (int k = 0; k < depth; k += square_side) {
    uint32_t left[strips][4];
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) take_square(left[strip], a, strip, k);

#pragma unroll
    for (int column = 0; column < width; column += square_side) {
      // The tensor cores take the right side by columns.
      uint32_t words[4];
      if constexpr (right == Right::as_is) {
        load_square<Quarters::down_first, true>(words, b, k, column);
      } else {
        load_square<Quarters::across_first, false>(words, b, column, k);
      }
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        float* const values = sums[strip].values + column / 2;
        multiply_add<Element>(values, left[strip], words);
        multiply_add<Element>(values + 4, left[strip], words + 2);
      }
    }
  }
}

}  // namespace treadle::cuda
