// The sm80 backward kernel and its launch.
#pragma once

#include "attention/backward/cuda/passes.h"
#include "attention/backward/cuda/tiled.h"
#include "attention/backward/sm80/block.cuh"
#include "attention/sm80/plan.h"
#include "core/kernel.h"

namespace treadle::attention::backward::sm80 {

// For one thread. As a function of its own it is compiled once for each size of tile.
template <int key_rows>
__device__ __noinline__ void find_work(Work& work, const Arguments& arguments, int query_rows) {
  const attention::Problem& forward = arguments.problem.forward;
  const Job job =
      arguments.jobs[arguments.problem.deterministic ? draw_job(arguments.scratch) : blockIdx.x];
  const KeyTile tile = KeySlots<key_rows>(forward)[job.slot];
  const auto kv_head = static_cast<int>(job.kv_head);
  work = {.tile = tile,
          .steps = Steps::of(tile, query_rows, forward.group_size()),
          .kv_head = kv_head,
          .first_head = kv_head * forward.group_size(),
          .place = arguments.jobs.place(job)};
}

// nvcc cannot launch a kernel with a struct for a template argument, so `Variant` holds the shape.
template <class Element, class Variant>
__global__ void __launch_bounds__(Variant::shape.threads(), Variant::shape.blocks_per_sm)
    backward_kernel(const __grid_constant__ Arguments arguments) {
#if __CUDA_ARCH__ >= 800
  constexpr Shape shape = Variant::shape;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<shape>*>(memory);
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();

  if (threadIdx.x == 0) find_work<shape.key_rows>(shared.work, arguments, shape.query_rows);
  __syncthreads();
  Block<Element, shape, sum_order(cuda::compiled_version)>(arguments, shared).run();
#endif
}

template <class Variant>
void prepare_backward() {
  constexpr int bytes = sizeof(Shared<Variant::shape>);
  static_assert(bytes <= attention::sm80::Shape::ampere_shared_bytes);
  if (cuda::code_version() < 80) return;
  load_passes();
  cuda::load_kernel(backward_kernel<cuda::Float16, Variant>, bytes);
  cuda::load_kernel(backward_kernel<cuda::BFloat16, Variant>, bytes);
}

template <Shape shape>
Needs needs_of(const Problem& problem) {
  const int64_t jobs = KeySlots<shape.key_rows>(problem.forward).count() * problem.forward.kv_heads;
  return {.sum_width = shape.head_dim,
          .counters = problem.deterministic ? Relay<shape.warps>::counters_for(jobs) : 0};
}

template <class Variant>
void run_backward(const Problem& problem, const Launch& launch) {
  constexpr Shape shape = Variant::shape;
  const attention::Problem& forward = problem.forward;
  const Device& device = launch.device();
  Arguments arguments{.problem = problem,
                      .scratch = {problem, needs_of<shape>(problem), launch.workspace},
                      .jobs = {problem, KeySlots<shape.key_rows>(forward).count(),
                               device.multiprocessors * shape.blocks_per_sm},
                      .scales = Scales(forward),
                      .in_chunks = InChunks(problem),
                      .group_size = cuda::Divisor(forward.group_size())};
  const bool leaves_d_bias = needs_ordered_d_bias(problem);
  if (leaves_d_bias || !problem.d_bias) arguments.problem.d_bias = {};

  start_pass(arguments.problem, arguments.scratch, launch);
  cuda::launch_kernel(forward.dtype == DType::float16 ? backward_kernel<cuda::Float16, Variant>
                                                      : backward_kernel<cuda::BFloat16, Variant>,
                      {.blocks = arguments.jobs.count(),
                       .threads = shape.threads(),
                       .shared_bytes = sizeof(Shared<shape>),
                       .starts_early = true},
                      launch, arguments);
  finish_pass(problem, arguments.scratch, launch, sum_order(device.code_version));
  if (leaves_d_bias) write_d_bias_in_order(problem, arguments.scratch, launch);
}

// The row of the kernel table for one shape.
template <class Variant>
constexpr Kernel<Problem> backward_row(const char* name) {
  return {.name = name,
          .target = Target::cuda,
          .refuse = [](const Problem& problem,
                       const Device& device) { return refuse(problem, device, Variant::shape); },
          .workspace =
              [](const Problem& problem, const Device& /*device*/) {
                return Scratch::bytes(problem, needs_of<Variant::shape>(problem));
              },
          .prepare = prepare_backward<Variant>,
          .run = run_backward<Variant>};
}

}  // namespace treadle::attention::backward::sm80
