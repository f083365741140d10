// The Hopper backward kernel and its launch.
#pragma once

#include <algorithm>

#include "attention/backward/cuda/passes.h"
#include "attention/backward/sm90/consumer.cuh"
#include "attention/backward/sm90/loader.cuh"
#include "attention/backward/sm90/scheduler.cuh"
#include "attention/backward/sm90/writer.cuh"
#include "attention/sm90/plan.h"
#include "core/kernel.h"

namespace treadle::attention::backward::sm90 {

// nvcc cannot launch a kernel with a struct for a template argument, so `Variant` holds the shape.
template <class Element, class Variant>
__global__ void __launch_bounds__(threads, 1)
    backward_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Shape shape = Variant::shape;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<shape>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  cuda::allow_next_kernel();

  const int warp = uniform(static_cast<int>(threadIdx.x / cuda::warp_size));
  if (warp < warps_per_group) {
    shrink_registers<producer_registers>();
    if (warp == 0) {
      Scheduler<shape>(arguments, shared).run();
    } else if (warp == 1) {
      Loader<shape>(arguments, shared).run();
    } else if (elect_one()) {
      Writer<shape>(arguments, shared).run();
    }
  } else {
    grow_registers<consumer_registers>();
    Consumer<Element, shape>(arguments, shared, warp - warps_per_group).run();
  }
}

template <class Variant>
void launch_backward(const Problem& problem, const Launch& launch) {
  constexpr Shape shape = Variant::shape;
  constexpr int panel = Shared<shape>::KeyPart::panel_columns;
  static_assert(sizeof(Shared<shape>) <= 227 * 1024, "the most that a block may have");
  const int resident = launch.device().multiprocessors;
  const Plan plan = plan_for(problem, shape.head_dim, resident);

  const attention::sm90::Tensors tensors(reading_d_out(problem));
  const Arguments arguments{
      .q = RowMap::of(tensors.q, shape.query_rows(), panel),
      .k = RowMap::of(tensors.k, wgmma_rows, panel),
      .v = RowMap::of(tensors.v, wgmma_rows, panel),
      .d_out = RowMap::of(tensors.out, shape.query_rows(), panel),
      .problem = problem,
      .scratch = {problem, needs_of(problem, plan, shape.head_dim), launch.workspace},
      .plan = plan,
      .scales = Scales(problem.forward),
      .partial = partial_sums_of(problem, plan, shape.head_dim, launch.workspace)};
  start_pass(problem, arguments.scratch, launch);
  cuda::launch_kernel(problem.forward.dtype == DType::float16
                          ? backward_kernel<cuda::Float16, Variant>
                          : backward_kernel<cuda::BFloat16, Variant>,
                      {.blocks = std::min<unsigned>(plan.tiles(), resident),
                       .threads = threads,
                       .shared_bytes = sizeof(Shared<shape>),
                       .starts_early = true},
                      launch, arguments);
  finish_pass(problem, arguments.scratch, launch, SumOrder::panels);
  if (arguments.partial.data != nullptr) join_parts(problem, arguments.partial, launch);
}

// The row of the kernel table for one shape.
template <class Variant>
constexpr Kernel<Problem> backward_row(const char* name) {
  return {.name = name,
          .target = Target::sm90,
          .refuse =
              [](const Problem& problem, const Device&) {
                return refuse(problem, Variant::shape.head_dim, Variant::shape.general);
              },
          .workspace =
              [](const Problem& problem, const Device& device) {
                return workspace_bytes(problem, Variant::shape.head_dim, device.multiprocessors);
              },
          .prepare =
              [] {
                constexpr int bytes = sizeof(Shared<Variant::shape>);
                RowMap::prepare();
                load_passes();
                load_joining_pass();
                cuda::load_kernel(backward_kernel<cuda::Float16, Variant>, bytes);
                cuda::load_kernel(backward_kernel<cuda::BFloat16, Variant>, bytes);
              },
          .run = launch_backward<Variant>};
}

}  // namespace treadle::attention::backward::sm90
