// Asynchronous products of tiles on Hopper's tensor cores. A warpgroup computes 64 rows.
#pragma once

#include <cstdint>

#include "cuda/fragment.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma_instruction.cuh"
#include "cuda/swizzle.h"

namespace treadle::cuda::sm90 {

inline constexpr int wgmma_rows = 64;
inline constexpr int wgmma_depth = 16;
inline constexpr uint32_t descriptor_unit = 16;  // bytes

// Tells wgmma where the part of a tile from [row, column] on lies. `row` is a multiple of 8. In a
// cluster a block's rank spills from the address into the panel offset, which only
// `start_adding_product` uses. `later_units` moves on by whole panels, or by eight rows at a time.
template <class Tile>
__device__ __forceinline__ uint64_t describe(const Tile& tile, int row, int column,
                                             uint32_t later_units = 0) {
  constexpr uint32_t unit = descriptor_unit;
  constexpr uint32_t swizzle_mode = Tile::row_bytes == 128 ? 1 : 2;
  constexpr uint32_t high = swizzle_mode << 30 | 8 * Tile::row_bytes / unit;
  const uint32_t low = shared_address(&tile) / unit + Tile::offset(row, column) / unit +
                       (Tile::panel_bytes / unit << 16) + later_units;
  return uint64_t{high} << 32 | low;
}

// The left operand's columns from `column` on.
template <int columns>
__device__ __forceinline__ uint64_t slice(const SwizzledTile<wgmma_rows, columns>& a, int column) {
  return describe(a, 0, column);
}

template <class Element, int columns>
__device__ __forceinline__ const uint32_t* slice(const Operand<Element, columns>& a, int column) {
  return a.pairs + column / 4;
}

// Keeps the compiler from moving accesses to `sums` across this point: it cannot know that the
// tensor cores use them until `wait_for_products`.
template <int columns>
__device__ __forceinline__ void pin(Sums<columns>& sums) {
#pragma unroll
  for (int i = 0; i < columns / 2; ++i) asm volatile("" : "+f"(sums.values[i])::"memory");
}

template <class Element, int columns>
__device__ __forceinline__ void pin(Operand<Element, columns>& operand) {
#pragma unroll
  for (uint32_t& pair : operand.pairs) asm volatile("" : "+r"(pair)::"memory");
}

// Between a thread's writes to sums or operands in registers and the products that use them.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_product() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts sums = a * transpose(b), plus sums if `add`.
template <class Element, bool add = false, class Left, int width, int depth>
__device__ __forceinline__ void start_product_transposed(Sums<width>& sums, const Left& a,
                                                         const SwizzledTile<width, depth>& b) {
  Wgmma<width>::template issue<Element, add, false>(sums.values, slice(a, 0), describe(b, 0, 0));
#pragma unroll
  for (int k = wgmma_depth; k < depth; k += wgmma_depth) {
    Wgmma<width>::template issue<Element, true, false>(sums.values, slice(a, k), describe(b, 0, k));
  }
  commit_product();
}

// Starts sums += a * b.
template <class Element, int width, int depth>
__device__ __forceinline__ void start_adding_product(Sums<width>& sums,
                                                     const Operand<Element, depth>& a,
                                                     const SwizzledTile<depth, width>& b) {
#pragma unroll
  for (int k = 0; k < depth; k += wgmma_depth) {
    Wgmma<width>::template issue<Element, true, true>(sums.values, slice(a, k), describe(b, k, 0));
  }
  commit_product();
}

// Starts sums = a * b for 64 rows of `a` and one panel of `b`. Both come in parts along the depth.
template <class Element, int parts, int height, int depth, int width>
__device__ __forceinline__ void start_product(Sums<64>& sums,
                                              const SwizzledTile<height, depth> (&a)[parts],
                                              int first_row,
                                              const SwizzledTile<depth, width> (&b)[parts],
                                              int panel) {
  const uint32_t rows = first_row * (a[0].row_bytes / descriptor_unit);
  const uint32_t panels = panel * (b[0].panel_bytes / descriptor_unit);
  Wgmma<64>::issue<Element, false, true>(sums.values, describe(a[0], 0, 0, rows),
                                         describe(b[0], 0, 0, panels));
#pragma unroll
  for (int k = wgmma_depth; k < parts * depth; k += wgmma_depth) {
    Wgmma<64>::issue<Element, true, true>(sums.values, describe(a[k / depth], 0, k % depth, rows),
                                          describe(b[k / depth], k % depth, 0, panels));
  }
  commit_product();
}

// Makes a warp's rows the 16 columns of `tile` from `first_column` on. Products may read them once
// they have passed a barrier with this warp.
template <class Element, int rows>
__device__ __forceinline__ void store_transposed(const Operand<Element, rows>& operand,
                                                 SwizzledTile<rows, 64>& tile, int first_column) {
  const uint32_t lane = lane_index();
  const uint32_t own =
      shared_address(&tile) + tile.offset(lane / 16 * 8 + lane % 8, first_column + (lane & 8));
#pragma unroll
  for (int row = 0; row < rows; row += 16) {
    const uint32_t* pairs = operand.pairs + row / 4;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     own + row * tile.row_bytes),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
  ptx::fence_proxy_async(ptx::space_shared);
  __syncwarp();
}

// Waits until only the `later` last products may still read their operands.
template <int later>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(later) : "memory");
}

// Waits for the product into `sums`, after which `later` more were started.
template <int later, int columns>
__device__ __forceinline__ void wait_for_product(Sums<columns>& sums) {
  wait_for_products<later>();
  pin(sums);
}

}  // namespace treadle::cuda::sm90
