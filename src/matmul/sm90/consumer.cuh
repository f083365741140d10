// A warpgroup that multiplies 64 rows of each tile, and hands the sums to its writers.
#pragma once

#include "matmul/sm90/writer.cuh"

namespace treadle::matmul::sm90 {

template <class Element, int width>
class Consumer {
 public:
  // `warp` counts through both consumers.
  __device__ Consumer(const Arguments& arguments, Shared<width>& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    Writer<Element> writer(arguments_, shared_.outboxes[warp_]);
    cuda::wait_for_previous_kernel();

    for (Tiles tiles(arguments_.schedule); tiles.remain(); tiles.advance()) {
      const int meeting = tiles.at_last() ? never : meeting_step();
      start_step<false>();
#pragma unroll 1
      for (int step = 1; step < arguments_.steps; ++step) {
        start_step<true>();
        wait_for_products<1>();
        release_step();
        if (step == meeting) meet<consumers>(meeting_barrier);
      }
      wait_for_product<0>(sums_);
      release_step();
      writer.write(sums_, own_place(tiles.current()));
    }
    wait_for_store();
  }

 private:
  static constexpr int stages = Shared<width>::stages;
  static constexpr int meeting_barrier = 1;
  static constexpr int never = 0;

  // The second consumer holds back this many last steps until the first has started all of its
  // own. Each then has the tensor cores to itself while the other writes its results.
  static constexpr int lag = stages - 1;
  static_assert(lag < stages, "the first consumer's last step must fit in the ring");

  __device__ __forceinline__ int consumer() const { return warp_ / warps_per_group; }

  __device__ __forceinline__ int meeting_step() const {
    const int last = arguments_.steps - 1;
    return last > lag ? last - consumer() * lag : never;
  }

  template <bool add>
  __device__ __forceinline__ void start_step() {
    const auto& stage = shared_.ring[next_.stage()];
    shared_.pipeline.wait(next_);
    begin_products();
    start_product_transposed<Element, add>(sums_, stage.a[consumer()], stage.b);
    next_.advance();
  }

  __device__ __forceinline__ void release_step() {
    shared_.pipeline.template release_in_cluster<pair_blocks>(oldest_);
  }

  __device__ __forceinline__ Place own_place(const Tile& tile) const {
    const int first = tile.row + warp_ * piece_rows;
    const int count = min(static_cast<int>(arguments_.product.rows) - first, piece_rows);
    return {{tile.outer, tile.inner, first, count}, tile.column};
  }

  const Arguments& arguments_;
  Shared<width>& shared_;
  int warp_;
  Cursor<stages> next_;    // to multiply
  Cursor<stages> oldest_;  // to release
  Sums<width> sums_;
};

}  // namespace treadle::matmul::sm90
