// The thread that loads a block's operands.
#pragma once

#include "matmul/sm90/block.cuh"

namespace treadle::matmul::sm90 {

template <int width>
class Producer {
 public:
  __device__ Producer(const Arguments& arguments, Shared<width>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void run() {
    Tiles tiles(arguments_.schedule);
    prefetch(tiles.current());
    cuda::wait_for_previous_kernel();

    for (; tiles.remain(); tiles.advance()) {
      const Tile tile = tiles.current();
#pragma unroll 1
      for (int step = 0; step < arguments_.steps; ++step) load(tile, step * step_depth);
    }
    shared_.pipeline.wait_until_all_free(at_);
  }

 private:
  using Stage = typename Shared<width>::Stage;
  static constexpr int stages = Shared<width>::stages;
  static constexpr int half_width = width / halves;

  __device__ __forceinline__ static Box a_box(const Tile& tile, int half) {
    return {tile.outer, tile.inner, tile.row + half * wgmma_rows, wgmma_rows};
  }

  __device__ __forceinline__ Box b_box(const Tile& tile, int half) const {
    const int first = tile.column + (arguments_.product.is_gated ? 0 : half * half_width);
    return {tile.outer, tile.inner, first, half_width};
  }

  // The L2 may fetch weights while the previous kernel runs, since it sees that kernel's writes.
  __device__ __forceinline__ void prefetch(const Tile& tile) const {
    prefetch_map(arguments_.a);
#pragma unroll 1
    for (int step = 0; step < min(stages, arguments_.steps); ++step) {
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        start_prefetch<decltype(Stage::b)>(arguments_.b[half], b_box(tile, half),
                                           step * step_depth);
      }
    }
  }

  // Of the operand that a pair shares, each block loads one half into both. So every stage gets all
  // of its bytes, of which those beyond an edge are zeros.
  __device__ __forceinline__ void load(const Tile& tile, int k) {
    const int own = static_cast<int>(Tiles::member());
    Stage& stage = shared_.ring[at_.stage()];
    Barrier& done = shared_.pipeline.arrivals(at_);
    shared_.pipeline.wait_until_free(at_);
    shared_.pipeline.expect(at_, sizeof(Stage));
    if (tile.shares_a) {
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        start_load(stage.b, arguments_.b[half], b_box(tile, half), done, Reuse::normal,
                   half * half_width, k);
      }
      start_multicast<pair_blocks>(stage.a[own], arguments_.a, a_box(tile, own), done,
                                   Reuse::normal, 0, k);
    } else {
      start_multicast<pair_blocks>(stage.b, arguments_.b[own], b_box(tile, own), done,
                                   Reuse::normal, own * half_width, k);
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        start_load(stage.a[half], arguments_.a, a_box(tile, half), done, Reuse::normal, 0, k);
      }
    }
    at_.advance();
  }

  const Arguments& arguments_;
  Shared<width>& shared_;
  Cursor<stages> at_;
};

}  // namespace treadle::matmul::sm90
