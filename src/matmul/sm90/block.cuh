// What the warps of one block share: their roles, their tiles and shared memory.
#pragma once

#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "matmul/sm90/plan.h"

namespace treadle::matmul::sm90 {

using namespace cuda::sm90;
using cuda::Sums;
using cuda::SwizzledTile;

inline constexpr int consumers = tile_rows / wgmma_rows;
inline constexpr int consumer_warps = consumers * warps_per_group;
inline constexpr int block_threads = (1 + consumers) * warpgroup_size;
inline constexpr int producer_registers = 24;
inline constexpr int consumer_registers = 240;
static_assert(consumers == halves && piece_rows == cuda::fragment_rows);

// A warp fills one buffer while TMA reads the other.
struct Outbox {
  static constexpr int buffers = 2;

  SwizzledTile<piece_rows, piece_columns> pieces[buffers];
};

template <int width>
struct Shared {
  struct Stage {
    SwizzledTile<wgmma_rows, step_depth> a[halves];
    SwizzledTile<width, step_depth> b;
  };

  static constexpr int ring_bytes = 192 * 1024;  // what the outboxes leave
  static constexpr int stages = ring_bytes / sizeof(Stage);

  Stage ring[stages];
  Outbox outboxes[consumer_warps];
  Pipeline<stages> pipeline;
};

// Goes through the tiles of this block. Clusters take pairs in turn, since all cost the same.
class Tiles {
 public:
  __device__ explicit Tiles(const Schedule& schedule) : schedule_(schedule) {}

  __device__ __forceinline__ static unsigned member() { return blockIdx.x % pair_blocks; }

  __device__ __forceinline__ bool remain() const { return pair_ < schedule_.pairs(); }
  __device__ __forceinline__ bool at_last() const { return next() >= schedule_.pairs(); }
  __device__ __forceinline__ Tile current() const { return schedule_.tile(pair_, member()); }
  __device__ __forceinline__ void advance() { pair_ = next(); }

 private:
  __device__ __forceinline__ unsigned next() const { return pair_ + gridDim.x / pair_blocks; }

  const Schedule& schedule_;
  unsigned pair_ = blockIdx.x / pair_blocks;
};

}  // namespace treadle::matmul::sm90
