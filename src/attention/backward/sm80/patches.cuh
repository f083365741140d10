// Products of two tiles of shared memory, of which each warp computes a patch.
#pragma once

#include <cstdint>

#include "attention/backward/sm80/plan.h"
#include "cuda/mma.cuh"

namespace treadle::attention::backward::sm80 {

// Where a patch lies in its product.
struct Origin {
  int row;
  int column;
};

__device__ __forceinline__ int own_warp() { return cuda::uniform(threadIdx.x / cuda::warp_size); }

// Of a patch's number, in a product of so many columns.
template <Patch patch, unsigned columns>
__device__ __forceinline__ Origin origin_of(unsigned number) {
  constexpr unsigned across = columns / patch.columns;
  return {static_cast<int>(number / across) * patch.rows,
          static_cast<int>(number % across) * patch.columns};
}

// How a side of a product lies in its tile.
using Side = cuda::Right;

template <Patch patch>
struct PatchSums {
  static constexpr int count = patch.rows / cuda::fragment_rows;

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& strip : strips) strip.clear();
  }

  // Adds this patch of a * b.
  template <class Element, Side left, Side right, class LeftTile, class RightTile>
  __device__ __forceinline__ void add_product(const LeftTile& a, const RightTile& b, Origin at) {
    using enum cuda::Quarters;
    constexpr bool turns_a = left == Side::transposed;
    constexpr bool turns_b = right == Side::as_is;  // the tensor cores take it by columns
    constexpr int depth = turns_a ? LeftTile::rows : LeftTile::columns;
    static_assert(depth == (turns_b ? RightTile::rows : RightTile::columns));
    const cuda::Squares<LeftTile, turns_a ? across_first : down_first, turns_a> lefts(
        a, turns_a ? 0 : at.row, turns_a ? at.row : 0);
    const cuda::Squares<RightTile, turns_b ? down_first : across_first, turns_b> rights(
        b, turns_b ? 0 : at.column, turns_b ? at.column : 0);

#pragma unroll
    for (int k = 0; k < depth; k += cuda::square_side) {
      cuda::Square<Element> own[count];
#pragma unroll
      for (int strip = 0; strip < count; ++strip) {
        const int row = strip * cuda::fragment_rows;
        own[strip] = lefts.template load<Element>(turns_a ? k : row, turns_a ? row : k);
      }
#pragma unroll
      for (int column = 0; column < patch.columns; column += cuda::square_side) {
        const auto square =
            rights.template load<Element>(turns_b ? k : column, turns_b ? column : k);
#pragma unroll
        for (int strip = 0; strip < count; ++strip) {
          float* const values = strips[strip].values + column / 2;
          cuda::multiply_add<Element>(values, own[strip].pairs, square.pairs);
          cuda::multiply_add<Element>(values + 4, own[strip].pairs, square.pairs + 2);
        }
      }
    }
  }

  cuda::Sums<patch.columns> strips[count];
};

// Writes a warp's 16 rows into a tile.
template <class Element, int columns, class Tile>
__device__ __forceinline__ void store_strip(Tile& tile,
                                            const cuda::Operand<Element, columns>& strip,
                                            Origin at) {
  const uint32_t own =
      Tile::moved(Tile::offset(cuda::fragment_row(0), 2 * cuda::lane_in_quad()), at.row, at.column);
#pragma unroll
  for (int i = 0; i < columns / 4; ++i) {
    *reinterpret_cast<uint32_t*>(tile.bytes + Tile::moved(own, i % 2 * 8, i / 2 * 8)) =
        strip.pairs[i];
  }
}

}  // namespace treadle::attention::backward::sm80
