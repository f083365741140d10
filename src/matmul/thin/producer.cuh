// The thread that loads a block's operands.
#pragma once

#include "matmul/thin/block.cuh"

namespace treadle::matmul::thin {

template <int width>
class Producer {
 public:
  __device__ Producer(const Arguments& arguments, Shared& shared, Share share)
      : arguments_(arguments),
        division_(arguments.division),
        shared_(shared),
        first_tile_(share.first_tile),
        first_k_(division_.first_step(share.split) * division_.step_depth()),
        steps_(division_.steps_of(share.split)) {}

  __device__ __forceinline__ void run() {
    int index = first_tile_;
    Tile tile(arguments_, index);
    prefetch_map(arguments_.a);
    cuda::wait_for_previous_kernel();

    while (true) {
#pragma unroll 1
      for (int step = 0; step < steps_; ++step) {
        load(tile, first_k_ + step * division_.step_depth());
      }
      index += division_.clusters;
      if (index >= division_.tiles) return;
      tile = Tile(arguments_, index);
    }
  }

 private:
  // One thread must keep up with memory, so its loop is spared the ragged case.
  __device__ __forceinline__ static const RowMap& dense(const RowMap& map) {
    const bool is_ragged = map.ragged;
    __builtin_assume(!is_ragged);
    return map;
  }

  // Calls `visit(slab, map, box, first_channel)` for the slabs of the panel that starts at `k`.
  template <class Visitor>
  __device__ __forceinline__ void for_each_slab(const Tile& tile, int k,
                                                const Visitor& visit) const {
    const bool is_gated = arguments_.product.is_gated;
    const bool by_rows = arguments_.b_by_rows;
#pragma unroll
    for (int slab = 0; slab < most_slabs; ++slab) {
      if (slab > 0 && slab >= division_.slabs) break;
      const int column = tile.column_of(slab, is_gated);
      visit(slab, dense(arguments_.b[slab % 2]),
            Box{tile.outer, tile.inner, by_rows ? k : column, Slab::rows}, by_rows ? column : k);
    }
  }

  // Every stage gets all of its bytes, of which those beyond an edge are zeros.
  __device__ __forceinline__ void load(const Tile& tile, int k) {
    const Reuse b_reuse = arguments_.b_repeats ? Reuse::normal : Reuse::none;
    Barrier& done = shared_.full[at_.stage];
    unsigned char* target = shared_.ring() + at_.stage * division_.stage_bytes();
    shared_.empty[at_.stage].wait(at_.parity ^ 1);
    done.arrive_expecting(division_.stage_bytes());
#pragma unroll 1
    for (int panel = 0; panel < division_.panels; ++panel) {
      auto* slabs = reinterpret_cast<Slab*>(target);
      for_each_slab(tile, k, [&](int slab, const RowMap& map, Box box, int channel) {
        start_load(slabs[slab], map, box, done, b_reuse, 0, channel);
      });
      start_load(*reinterpret_cast<Rows<width>*>(slabs + division_.slabs), dense(arguments_.a),
                 {tile.outer, tile.inner, 0, width}, done, Reuse::normal, 0, k);
      target += division_.panel_bytes;
      k += panel_depth;
    }
    at_.advance(division_.stages);
  }

  const Arguments& arguments_;
  const Division& division_;
  Shared& shared_;
  int first_tile_;
  int first_k_;
  int steps_;
  Position at_;
};

}  // namespace treadle::matmul::thin
