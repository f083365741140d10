// Copies between global memory and swizzled tiles by the tensor memory accelerator. One thread
// issues each.
#pragma once

#include <cstdint>

#include "cuda/fragment.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/row_map.h"
#include "cuda/swizzle.h"

namespace treadle::cuda::sm90 {

// How soon the L2 may drop what a load brought. The values are those of PTX's `createpolicy`.
enum class Reuse : uint64_t { normal = 0x1000000000000000, none = 0x12F0000000000000 };

__device__ __forceinline__ void prefetch_map(const RowMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Fills as many of the tile's rows as the map's box has, and signals their bytes to `done`. The
// swizzle follows the address, so `first_row` may be any.
template <class Tile>
__device__ __forceinline__ void start_load(Tile& tile, const RowMap& map, Box box, Barrier& done,
                                           Reuse reuse = Reuse::normal, int first_row = 0,
                                           int first_channel = 0) {
  const uint32_t target = shared_address(&tile) + first_row * Tile::row_bytes;
#pragma unroll
  for (int column = 0; column < Tile::columns; column += Tile::panel_columns) {
    const auto at = map.coordinates(box, first_channel + column);
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(target + Tile::offset(0, column)),
        "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
        "r"(shared_address(&done)), "l"(uint64_t(reuse))
        : "memory");
  }
}

// The same, into this tile and to this barrier in each of a cluster's `blocks`, for one read of the
// L2. The tile must be free in all of them.
template <int blocks, class Tile>
__device__ __forceinline__ void start_multicast(Tile& tile, const RowMap& map, Box box,
                                                Barrier& done, Reuse reuse, int first_row = 0,
                                                int first_channel = 0) {
  static_assert(Tile::panels == 1);
  const auto at = map.coordinates(box, first_channel);
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(
          shared_address(&tile) + first_row * Tile::row_bytes),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(shared_address(&done)), "h"(uint16_t{(1 << blocks) - 1}), "l"(uint64_t(reuse))
      : "memory");
}

// Brings what `start_load` would read into the L2.
template <class Tile>
__device__ __forceinline__ void start_prefetch(const RowMap& map, Box box, int first_channel = 0) {
#pragma unroll
  for (int column = 0; column < Tile::columns; column += Tile::panel_columns) {
    const auto at = map.coordinates(box, first_channel + column);
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
        "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
  }
}

// Waits until this warp's `store_fragment` no longer reads its tile, but for the `later` last.
template <int later = 0>
__device__ __forceinline__ void wait_for_store() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<later>{});
  __syncwarp();
}

// Writes a warp's rows to global memory by way of a tile of its own. For the whole warp. A warp
// that uses several `tiles` in turn must store no empty box.
template <int tiles = 1, class Element, int columns>
__device__ __forceinline__ void store_fragment(const Operand<Element, columns>& rows,
                                               SwizzledTile<fragment_rows, columns>& tile,
                                               const RowMap& map, Box box, int first_channel = 0) {
  const int lane = lane_index();
  wait_for_store<tiles - 1>();
#pragma unroll
  for (int column = 0; column < columns; column += 16) {
    const uint32_t* pairs = rows.pairs + column / 4;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(&tile) + tile.offset(lane % 16, column + lane / 16 * 8)),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
  ptx::fence_proxy_async(ptx::space_shared);
  __syncwarp();
  if (box.count > 0 && elect_one()) {
#pragma unroll
    for (int column = 0; column < columns; column += tile.panel_columns) {
      const auto at = map.coordinates(box, first_channel + column);
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map,
                                {at[0], at[1], at[2], at[3], at[4]},
                                tile.bytes + tile.offset(0, column));
    }
    ptx::cp_async_bulk_commit_group();
  }
}

}  // namespace treadle::cuda::sm90
