#include "attention/sm90/queue.h"
#include "cuda/launch.cuh"

namespace treadle::attention::sm90 {
namespace {

constexpr int packed_threads = 512;

// One block. Sequences claim their slots in any order, which changes no result.
__global__ void __launch_bounds__(packed_threads)
    open_queue_kernel(Queue* queue, const __grid_constant__ Schedule schedule, unsigned capacity,
                      cuda::Fault* fault) {
  __shared__ unsigned long long claimed;
  if (threadIdx.x == 0) claimed = 0;
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();
  __syncthreads();

  const Problem& problem = schedule.problem();
  const int sequences = problem.packed ? problem.batch + 2 : 0;
  for (int index = threadIdx.x; index < sequences; index += blockDim.x) {
    if (index < problem.batch &&
        !(problem.queries.is_valid(index) && problem.keys.is_valid(index))) {
      *fault = cuda::Fault::bad_offsets;
    }
    // Only bad offsets, which let sequences overlap, can ask for more than the capacity.
    Slot sequence = packed_sequence(problem, index);
    const unsigned tiles = schedule.tiles_of(sequence.queries);
    const auto first = static_cast<unsigned>(min(atomicAdd(&claimed, tiles), 1ULL * capacity));
    sequence.first_slot = static_cast<int>(first);
    for (unsigned slot = first; slot < min(first + tiles, capacity); ++slot) {
      queue->slots()[slot] = sequence;
    }
  }
  __syncthreads();
  const auto slots = static_cast<unsigned>(min(claimed, 1ULL * capacity));
  if (threadIdx.x == 0) *queue = {.taken = 0, .tiles = slots * problem.heads};
}

}  // namespace

void prepare_queue_kernel() { cuda::load_kernel(open_queue_kernel); }

void open_queue(Queue* queue, const Schedule& schedule, int capacity, const Launch& launch) {
  const unsigned threads = schedule.problem().packed ? packed_threads : cuda::warp_size;
  cuda::launch_kernel(open_queue_kernel, {.threads = threads, .starts_early = true}, launch, queue,
                      schedule, capacity, cuda::context_of(launch).fault_flag());
}

}  // namespace treadle::attention::sm90
