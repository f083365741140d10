#include <cub/block/block_scan.cuh>

#include "attention/sm90/queue.h"
#include "cuda/launch.cuh"

namespace treadle::attention::sm90 {
namespace {

constexpr int packed_threads = 512;

__global__ void open_dense_queue(Queue* queue) {
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();
  queue->taken = 0;
}

// One block, with a thread for each sequence.
__global__ void __launch_bounds__(packed_threads)
    open_packed_queue(Queue* queue, const __grid_constant__ Schedule schedule, int64_t capacity,
                      cuda::Fault* fault) {
  using Scan = cub::BlockScan<int64_t, packed_threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_memory;
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();

  const Problem& problem = schedule.problem();
  const int sequences = problem.batch + 2;
  int64_t filled = 0;
  for (int base = 0; base < sequences; base += packed_threads) {
    const int index = base + static_cast<int>(threadIdx.x);
    Slot sequence;
    if (index < sequences) sequence = packed_sequence(problem, index);
    if (index < problem.batch &&
        !(problem.queries.is_valid(index) && problem.keys.is_valid(index))) {
      *fault = cuda::Fault::bad_offsets;
    }

    const int64_t tiles = schedule.tiles_of(sequence.queries);
    int64_t before = 0;
    int64_t total = 0;
    Scan(scan_memory).ExclusiveSum(tiles, before, total);
    __syncthreads();

    // Only bad offsets, which let sequences overlap, can ask for more than the capacity.
    const int64_t first = filled + before;
    sequence.first_slot = static_cast<int>(first);
    for (int64_t slot = first; slot < min(first + tiles, capacity); ++slot) {
      queue->slots()[slot] = sequence;
    }
    filled = min(filled + total, capacity);
  }
  if (threadIdx.x == 0)
    *queue = {.taken = 0, .tiles = static_cast<unsigned>(filled * problem.heads)};
}

}  // namespace

void prepare_queue_kernels() {
  cuda::load_kernel(open_dense_queue);
  cuda::load_kernel(open_packed_queue);
}

void open_queue(Queue* queue, const Schedule& schedule, int capacity, const Launch& launch) {
  if (schedule.problem().packed) {
    cuda::launch_kernel(open_packed_queue, {.threads = packed_threads, .starts_early = true},
                        launch, queue, schedule, capacity, cuda::context_of(launch).fault_flag());
  } else {
    cuda::launch_kernel(open_dense_queue, {.starts_early = true}, launch, queue);
  }
}

}  // namespace treadle::attention::sm90
