// Hopper's ring of weights, for lines of whole chunks: each line is one bulk copy.
//
// The block never meets. A warp says when it leaves a stage, and waits for the others only in
// `catch_up`, so one warp's bookkeeping overlaps the products of the next.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "quantized/cuda/few_rows/kept.cuh"
#include "quantized/cuda/few_rows/walk.h"

namespace treadle::quantized::spans {

class BulkRing {
 public:
  static constexpr int least_version = 90;

  __device__ __forceinline__ BulkRing(const Plan& plan, const Walk& walk, int warp)
      : plan_(plan), walk_(walk), warp_(warp) {
    if (threadIdx.x < plan.stages) {
      Barriers& barriers = barriers_of(walk.stage() + threadIdx.x * plan.stage_bytes);
      barriers.filled.init(tile_lines);
      barriers.left.init(blockDim.x);
      cuda::sm90::publish_barriers();
    }
    __syncthreads();
  }

  // Starts the copies of the next tile, to a stage that no warp reads.
  __device__ __forceinline__ void start_tile() {
    start_line(warp_);
#pragma unroll 1
    for (int line = warp_ + plan_.warps; line < tile_lines; line += plan_.warps) start_line(line);
    walk_.advance();
  }

  // Waits for the next tile, and returns the address of its stage.
  __device__ __forceinline__ uint32_t enter() const {
    const uint32_t stage = walk_.next_stage();
    barriers_of(stage).filled.wait(walk_.lap_parity() ^ (walk_.ends_lap() ? 0 : 1));
    return stage;
  }

  // Waits until all warps have left the tile before, and refills its stage.
  __device__ __forceinline__ void catch_up() {
    barriers_of(walk_.stage()).left.wait(walk_.lap_parity() ^ 1);
    start_tile();
  }

  __device__ __forceinline__ void leave() const { barriers_of(walk_.stage()).left.arrive(); }

 private:
  struct Barriers {
    cuda::sm90::Barrier filled;  // each line arrives, even with no bytes
    cuda::sm90::Barrier left;    // each thread arrives, as racecheck requires
  };
  static_assert(sizeof(Barriers) == chunk_bytes);

  __device__ __forceinline__ Barriers& barriers_of(uint32_t stage) const {
    return *shared_at<Barriers>(stage - chunk_bytes);
  }

  __device__ __forceinline__ void start_line(int line) const {
    cuda::sm90::Barrier& filled = barriers_of(walk_.stage()).filled;
    const int bytes = walk_.has(line) ? walk_.bytes() : 0;
    if (!cuda::sm90::elect_one()) return;
    filled.arrive_expecting(bytes);
    if (bytes == 0) return;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], %4;" ::"r"(walk_.stage() + line * plan_.pitch),
        "l"(walk_.start_of(line)), "r"(bytes), "r"(cuda::shared_address(&filled)),
        "l"(cuda::policy_of_once())
        : "memory");
  }

  const Plan& plan_;
  Walk walk_;
  int warp_;
};

}  // namespace treadle::quantized::spans
