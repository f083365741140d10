#include <cub/block/block_scan.cuh>

#include "attention/sm90/queue.h"
#include "cuda/launch.cuh"

namespace treadle::attention::sm90 {
namespace {

constexpr int slot_threads = 512;

__global__ void open_bare_queue(Queue* queue) {
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();
  queue->taken = 0;
}

// One block, with a thread for each entry.
__global__ void __launch_bounds__(slot_threads)
    open_slotted_queue(Queue* queue, const __grid_constant__ Schedule schedule, int64_t capacity,
                       Fault* fault) {
  using Scan = cub::BlockScan<int64_t, slot_threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_memory;
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();

  const Problem& problem = schedule.problem();
  int64_t filled = 0;
  for (int base = 0; base < Entry::count(problem); base += slot_threads) {
    const Entry entry(problem, base + static_cast<int>(threadIdx.x));
    if (entry.fault != Fault::none) *fault = entry.fault;

    const int64_t tiles = schedule.tiles_of(entry.sequence) + schedule.tiles_of(entry.padding);
    int64_t before = 0;
    int64_t total = 0;
    Scan(scan_memory).ExclusiveSum(tiles, before, total);
    __syncthreads();

    // Only bad offsets, which let sequences overlap, can ask for more than the capacity.
    int64_t slot = filled + before;
    const auto fill = [&](Span span) {
      const int64_t end = min(slot + schedule.tiles_of(span), capacity);
      span.first_slot = static_cast<int>(slot);
      for (; slot < end; ++slot) Queue::slots(queue)[slot] = span;
    };
    fill(entry.sequence);
    fill(entry.padding);
    filled = min(filled + total, capacity);
  }
  if (threadIdx.x == 0)
    *queue = {.taken = 0, .tiles = static_cast<unsigned>(filled * problem.heads)};
}

}  // namespace

void prepare_queue_kernels() {
  cuda::load_kernel(open_bare_queue);
  cuda::load_kernel(open_slotted_queue);
}

void open_queue(Queue* queue, const Schedule& schedule, int capacity, const Launch& launch) {
  if (schedule.has_slots()) {
    cuda::launch_kernel(open_slotted_queue, {.threads = slot_threads, .starts_early = true}, launch,
                        queue, schedule, capacity, cuda::fault_flag_of(launch));
  } else {
    cuda::launch_kernel(open_bare_queue, {.starts_early = true}, launch, queue);
  }
}

}  // namespace treadle::attention::sm90
