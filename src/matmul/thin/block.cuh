// What the warps of one block share: their tiles and shared memory.
#pragma once

#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "matmul/thin/plan.h"

namespace treadle::matmul::thin {

using namespace cuda::sm90;
using cuda::Sums;
using cuda::SwizzledTile;

// A panel of b: [column, k], or [k, column] if b lies by rows.
using Slab = SwizzledTile<slab_columns, panel_depth>;
static_assert(sizeof(Slab) == slab_bytes && slab_columns == wgmma_rows);

template <int width>
using Rows = SwizzledTile<width, panel_depth>;

// The start of a block's shared memory. `Division` lays out the rest.
struct alignas(barrier_bytes) Shared {
  __device__ __forceinline__ unsigned char* ring() {
    return reinterpret_cast<unsigned char*>(this + 1);
  }

  Barrier full[most_stages];
  Barrier empty[most_stages];
};
static_assert(sizeof(Shared) == barrier_bytes);

// A position in the ring, whose length is a run-time value.
struct Position {
  __device__ __forceinline__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }

  int stage = 0;
  uint32_t parity = 0;
};

// What this block does: one part of K, in every tile that its cluster takes.
struct Share {
  __device__ explicit Share(const Arguments& arguments) {
    uint32_t cluster = blockIdx.x;
    split = static_cast<int>(arguments.splits.divide(cluster));
    first_tile = static_cast<int>(cluster);
  }

  int first_tile;
  int split;  // and its rank in the cluster
};

struct Tile {
  __device__ Tile(const Arguments& arguments, uint32_t index) {
    column = static_cast<int>(arguments.column_tiles.divide(index)) * arguments.tile_columns;
    inner = static_cast<int>(arguments.inner.divide(index));
    outer = static_cast<int>(index);
  }

  // The first column of out that a slab serves.
  __device__ __forceinline__ int column_of(int slab, bool is_gated) const {
    return column + (slab >> int{is_gated}) * slab_columns;
  }

  int outer;
  int inner;
  int column;
};

}  // namespace treadle::matmul::thin
