// The ring of weights for any GPU from Ampere on and any alignment: a warp copies a line a chunk to
// a lane, and the block meets once for each tile. Its verbs are those of `BulkRing`.
//
// The copies have no cache hint, with which ptxas 13 encodes them wrongly (docs/hopper.md).
#pragma once

#include "quantized/cuda/few_rows/kept.cuh"
#include "quantized/cuda/few_rows/walk.h"

namespace treadle::quantized::spans {

// Starts to copy the first `bytes` of an aligned chunk, and to fill the rest with zeros.
__device__ __forceinline__ void start_partial_copy(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

template <int span_bytes>
class ChunkRing {
 public:
  static constexpr int least_version = 80;

  __device__ __forceinline__ ChunkRing(const Plan& plan, const Walk& walk, int warp)
      : plan_(plan), walk_(walk), warp_(warp) {}

  __device__ __forceinline__ void start_tile() {
#pragma unroll 1
    for (int line = kept(warp_); line < tile_lines; line += plan_.warps) start_line(line);
    cuda::close_copy_group();
    walk_.advance();
  }

  __device__ __forceinline__ uint32_t enter() {
    wait_for_oldest<most_stages>();
    __syncthreads();
    start_tile();
    return walk_.stage();
  }

  // `enter` has done the work of both.
  __device__ __forceinline__ void catch_up() const {}
  __device__ __forceinline__ void leave() const {}

 private:
  static constexpr int stride = cuda::warp_size * chunk_bytes;

  template <int stages>
  __device__ __forceinline__ void wait_for_oldest() const {
    if constexpr (stages > 2) {
      if (plan_.stages < stages) return wait_for_oldest<stages - 1>();
    }
    cuda::wait_for_copy_groups<stages - 2>();
  }

  __device__ __forceinline__ void start_line(int line) const {
    if (!walk_.has(line)) return;
    const uint8_t* const start = walk_.start_of(line);
    const int own = static_cast<int>(cuda::unhoisted_lane()) * chunk_bytes;
    const uint32_t target = walk_.stage() + line * plan_.pitch + own;
    if (plan_.is_ragged) {
      const int lead = lead_of(start);
      const int end = lead + walk_.bytes();
#pragma unroll 1
      for (int at = 0; at < end + walk_.padding(); at += stride) {
        if (own + at >= end + walk_.padding()) continue;
        start_partial_copy(target + at, start - lead + own + at,
                           min(max(end - own - at, 0), chunk_bytes));
      }
    } else {
#pragma unroll
      for (int at = 0; at < most_warps * span_bytes; at += stride) {
        if (at >= walk_.bytes() - own) continue;
        cuda::start_chunk_copy(target + at, start + own + at, false);
      }
    }
  }

  const Plan& plan_;
  Walk walk_;
  int warp_;
};

}  // namespace treadle::quantized::spans
