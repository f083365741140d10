// Brings a block's weights to shared memory: tile after tile of one pass, and then the next pass.
//
// On Hopper a line of whole chunks is one bulk copy, which leaves the load unit to the products.
// Otherwise its threads copy a chunk at a time.
#pragma once

#include "quantized/cuda/few_rows/kept.cuh"
#include "quantized/cuda/few_rows/plan.h"

#if __CUDA_ARCH__ >= 900
#include "cuda/sm90/pipeline.cuh"
#endif

namespace treadle::quantized::spans {

// The same address. ptxas 13 would fold a uniform term of it into a copy that has a cache hint, and
// then encodes an illegal instruction. It must not be able to tell that the mask changes nothing.
__device__ __forceinline__ uint32_t unfolded(uint32_t chunk) {
  return chunk & ~uint32_t{chunk_bytes - 1};
}

// Starts to copy the first `bytes` of an aligned chunk, and to fill the rest with zeros.
__device__ __forceinline__ void start_partial_copy(uint32_t target, const void* source, int bytes) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
      "l"(source), "r"(bytes), "l"(cuda::policy_of_once())
      : "memory");
}

template <int span_bytes>
class Ring {
 public:
  __device__ __forceinline__ Ring(const Plan& plan, uint32_t address, int first_tile, int tiles)
      : plan_(plan), address_(address), first_tile_(first_tile), tiles_(tiles) {
    start_pass();
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < plan.stages) {
      barrier_of(threadIdx.x * plan.stage_bytes).init(tile_lines);
      cuda::sm90::publish_barriers();
    }
    __syncthreads();
#endif
  }

  // Starts the copies to all stages but the last.
  __device__ __forceinline__ void fill() {
#pragma unroll 1
    for (int stage = 0; stage < plan_.stages - 1; ++stage) start_tile();
  }

  // Waits for the next tile and for the whole block, and refills the stage that it has just left.
  // Returns the offset of the tile's stage.
  __device__ __forceinline__ int next() {
#if __CUDA_ARCH__ >= 900
    if (plan_.is_ragged) wait_for_oldest<most_stages>();
    __syncthreads();
    start_tile();
    if (stage_ == 0) lap_parity_ ^= 1;
    if (!plan_.is_ragged) barrier_of(stage_).wait(lap_parity_);
#else
    wait_for_oldest<most_stages>();
    __syncthreads();
    start_tile();
#endif
    return stage_;
  }

 private:
  static constexpr int idle = -1;  // the `bytes_` of a thread whose line another copies

  template <int stages>
  __device__ __forceinline__ void wait_for_oldest() const {
    if constexpr (stages > 2) {
      if (plan_.stages < stages) return wait_for_oldest<stages - 1>();
    }
    cuda::wait_for_copy_groups<stages - 2>();
  }

  __device__ __forceinline__ void start_pass() {
    const Copies copies = plan_.copies_of(static_cast<int>(threadIdx.x), first_tile_, pass_);
    source_ = copies.source;
    target_ = kept(address_ + copies.target);
    bytes_ = kept(has_bulk_copies && !plan_.is_ragged && !copies.is_first ? idle : copies.bytes);
    columns_ = kept(copies.columns);
    tiles_left_ = tiles_;
  }

#if __CUDA_ARCH__ >= 900
  static constexpr bool has_bulk_copies = true;

  __device__ __forceinline__ cuda::sm90::Barrier& barrier_of(int stage) const {
    return *shared_at<cuda::sm90::Barrier>(address_ + stage + plan_.stage_bytes - chunk_bytes);
  }

  // Each line arrives at the stage's barrier once, even with no bytes.
  __device__ __forceinline__ void start_whole_chunks(uint32_t target, int bytes) const {
    if (bytes_ == idle) return;
    cuda::sm90::Barrier& barrier = barrier_of(stage_);
    barrier.arrive_expecting(bytes);
    if (bytes == 0) return;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], %4;" ::"r"(target),
        "l"(source_), "r"(bytes), "r"(cuda::shared_address(&barrier)), "l"(cuda::policy_of_once())
        : "memory");
  }
#else
  static constexpr bool has_bulk_copies = false;

  __device__ __forceinline__ void start_whole_chunks(uint32_t target, int bytes) const {
#pragma unroll
    for (unsigned i = 0; i < ceil_div(span_bytes, warp_copiers * chunk_bytes); ++i) {
      const unsigned at = i * plan_.copy_stride;
      if (static_cast<int>(at) >= bytes) continue;
      cuda::start_chunk_copy<cuda::Read::once>(unfolded(target + at), source_ + at, false);
    }
    cuda::close_copy_group();
  }
#endif

  // A line that does not exist may keep what it held, which reaches only its own sums.
  __device__ __forceinline__ void start_tile() {
    const int bytes = columns_ > 0 ? bytes_ : 0;
    const uint32_t target = target_ + stage_;
    if (plan_.is_ragged) {
      const int end = bytes_ + plan_.padding_of(pass_);
#pragma unroll 1
      for (int at = 0; at < end; at += plan_.copy_stride) {
        start_partial_copy(unfolded(target + at), source_ + at,
                           min(max(bytes - at, 0), chunk_bytes));
      }
      cuda::close_copy_group();
    } else {
      start_whole_chunks(target, bytes);
    }

    stage_ = stage_ == plan_.last_stage_offset ? 0 : stage_ + plan_.stage_bytes;
    source_ += plan_.tile_stride;
    columns_ -= plan_.tile_columns;
    if (--tiles_left_ == 0) {
      ++pass_;
      start_pass();
    }
  }

  const Plan& plan_;
  uint32_t address_;
  int first_tile_;
  int tiles_;

  // Of the tile to be copied next. Once the ring is full, its stage is the next to be read.
  int stage_ = 0;
  uint32_t lap_parity_ = 1;  // of the stage that was read last
  int pass_ = 0;
  int tiles_left_;
  const uint8_t* source_;
  uint32_t target_;
  int bytes_;
  int columns_;
};

}  // namespace treadle::quantized::spans
