// Rings of shared-memory buffers that TMA fills and warps drain.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "cuda/instructions.cuh"
#include "cuda/sm90/warpgroup.cuh"

namespace treadle::cuda::sm90 {

namespace ptx = ::cuda::ptx;

// An mbarrier. A phase ends when its arrivals and all announced bytes have come.
class Barrier {
 public:
  __device__ __forceinline__ void init(uint32_t arrivals) { ptx::mbarrier_init(&state_, arrivals); }

  __device__ __forceinline__ void arrive() { ptx::mbarrier_arrive(&state_); }

  // For a whole warp: arrives once, if `condition` holds. It never becomes a branch.
  __device__ __forceinline__ void arrive_as_warp(bool condition = true) {
    asm volatile(
        "{ .reg .pred sends; elect.sync _|sends, 0xffffffff; setp.ne.and.u32 sends, %1, 0, sends;\n"
        "@sends mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(&state_)),
        "r"(uint32_t{condition})
        : "memory");
  }

  // For a whole warp: arrives once at this barrier in each block of a cluster.
  template <int blocks>
  __device__ __forceinline__ void arrive_in_cluster() {
    asm volatile(
        "{ .reg .pred sends; .reg .u32 remote;\n"
        "setp.lt.u32 sends, %1, %2;\n"
        "@sends mapa.shared::cluster.u32 remote, %0, %1;\n"
        "@sends mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&state_)),
        "r"(lane_index()), "n"(blocks)
        : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_,
                                   bytes);
  }

  // A new barrier counts as having just ended a phase of parity 1.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra.uni again; }" ::"r"(shared_address(&state_)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Between `Barrier::init` and the block-wide barrier after which TMA may signal it.
__device__ __forceinline__ void publish_barriers() {
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
}

// After `publish_barriers`: returns once the blocks of a cluster may signal each other's barriers.
// It orders no other memory between them, which would cost a fence across the GPU.
__device__ __forceinline__ void sync_cluster() {
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A position in a ring. Each user of the ring keeps its own.
template <int stages>
class Cursor {
 public:
  __device__ __forceinline__ uint32_t stage() const { return count_ % stages; }
  __device__ __forceinline__ uint32_t lap_parity() const { return count_ / stages % 2; }

  __device__ __forceinline__ void advance() {
    constexpr bool wraps_by_itself = (stages & (stages - 1)) == 0;
    count_ = wraps_by_itself || count_ + 1 < 2 * stages ? count_ + 1 : 0;
  }

 private:
  uint32_t count_ = 0;
};

// The barriers of a ring with one loading thread or warp, and several reading warps.
template <int stages>
class Pipeline {
 public:
  __device__ __forceinline__ void init(int releases, int announcements = 1) {
    for (int stage = 0; stage < stages; ++stage) {
      full_[stage].init(announcements);
      empty_[stage].init(releases);
    }
  }

  __device__ __forceinline__ void wait_until_free(Cursor<stages> at) {
    empty_[at.stage()].wait(at.lap_parity() ^ 1);
  }

  // Announces copies of `bytes` to a free stage. Readers then see this thread's earlier writes too.
  __device__ __forceinline__ void expect(Cursor<stages> at, uint32_t bytes) {
    full_[at.stage()].arrive_expecting(bytes);
  }

  // The barrier that those copies must signal.
  __device__ __forceinline__ Barrier& arrivals(Cursor<stages> at) { return full_[at.stage()]; }

  __device__ __forceinline__ void wait(Cursor<stages> at) {
    full_[at.stage()].wait(at.lap_parity());
  }

  // For a whole warp, which has waited for the stage and finished reading it.
  __device__ __forceinline__ void release(Cursor<stages>& at) {
    if (elect_one()) empty_[at.stage()].arrive();
    at.advance();
  }

  // The same where each thread counts. Threads that read the stage themselves, and not through
  // wgmma, use it, since racecheck does not let one lane arrive for its warp.
  __device__ __forceinline__ void release_as_thread(Cursor<stages>& at) {
    empty_[at.stage()].arrive();
    at.advance();
  }

  // The barrier at which `release` arrives, for readers that do so in another way.
  __device__ __forceinline__ Barrier& releases(Cursor<stages> at) { return empty_[at.stage()]; }

  // The same where the blocks of a cluster fill each other's stages. The reading warps of a ring
  // are then those of all blocks.
  template <int blocks>
  __device__ __forceinline__ void release_in_cluster(Cursor<stages>& at) {
    empty_[at.stage()].template arrive_in_cluster<blocks>();
    at.advance();
  }

  // For the loading thread, after its last stage: a block must not exit while another may still
  // signal its barriers.
  __device__ __forceinline__ void wait_until_all_free(Cursor<stages> at) {
    for (int stage = 0; stage < stages; ++stage, at.advance()) wait_until_free(at);
  }

 private:
  Barrier full_[stages];
  Barrier empty_[stages];
};

}  // namespace treadle::cuda::sm90
