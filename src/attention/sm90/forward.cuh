// The Hopper attention kernel and its launch.
#pragma once

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "attention/sm90/general_steps.cuh"
#include "attention/sm90/plain_steps.cuh"
#include "attention/sm90/plan.h"
#include "attention/sm90/producer.cuh"
#include "core/kernel.h"

namespace treadle::attention::sm90 {

// nvcc cannot launch a kernel with a struct for a template argument, so `Variant` holds the shape.
template <class Element, class Variant>
__global__ void __launch_bounds__(Variant::shape.threads(), Variant::shape.blocks_per_sm)
    forward_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Shape shape = Variant::shape;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<shape>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  cuda::allow_next_kernel();

  const int warp = uniform(static_cast<int>(threadIdx.x / cuda::warp_size));
  if (warp < warps_per_group) {
    shrink_registers<shape.producer_registers()>();
    Producer<shape>(arguments, shared).run(warp);
  } else {
    grow_registers<shape.consumer_registers()>();
    using Steps =
        std::conditional_t<shape.general, GeneralSteps<Element, shape>, PlainSteps<Element, shape>>;
    Steps(arguments, shared, warp - warps_per_group).run();
  }
}

// Leaves out the sequences with up to `left_out` queries, where lengths lie on the device.
template <class Variant>
void launch_forward(const Problem& problem, const Launch& launch, int left_out = 0) {
  constexpr Shape shape = Variant::shape;
  constexpr int panel = Shared<shape>::KeyTile::panel_columns;
  static_assert(panel == Shared<shape>::ValueTile::panel_columns);
  const int resident = launch.device().multiprocessors * shape.blocks_per_sm;
  const auto slots = static_cast<int>(Schedule::most_tiles(problem, shape.query_rows()));
  const int tiles = slots * problem.heads;
  const bool needs_queue = problem.has_lengths() || tiles > resident;
  const int box_rows = std::gcd(problem.page_table.page_size, shape.key_rows);

  const Tensors tensors(problem);
  const Arguments arguments{
      .q = RowMap::of(tensors.q, wgmma_rows, panel),
      .k = RowMap::of(tensors.k, box_rows, panel),
      .v = RowMap::of(tensors.v, box_rows, panel),
      .out = shape.staged_output ? RowMap::of(tensors.out, cuda::fragment_rows, panel) : RowMap{},
      .schedule = {problem, shape.query_rows(), shape.key_rows, resident, left_out},
      .queue = needs_queue ? static_cast<Queue*>(launch.workspace) : nullptr,
      .tiles = static_cast<unsigned>(tiles),
      .scales = Scales(problem),
      .box_rows = box_rows,
      .fault = cuda::fault_flag_of(launch)};
  if (needs_queue) open_queue(arguments.queue, arguments.schedule, slots, launch);
  cuda::launch_kernel(problem.dtype == DType::float16 ? forward_kernel<cuda::Float16, Variant>
                                                      : forward_kernel<cuda::BFloat16, Variant>,
                      {.blocks = static_cast<unsigned>(std::min(tiles, resident)),
                       .threads = shape.threads(),
                       .shared_bytes = sizeof(Shared<shape>),
                       .starts_early = true},
                      launch, arguments);
}

// The row of the kernel table for one shape.
template <class Variant>
constexpr Kernel<Problem> forward_row(const char* name) {
  return {.name = name,
          .target = Target::sm90,
          .refuse =
              [](const Problem& problem, const Device&) {
                return refuse(problem, Variant::shape.head_dim, Variant::shape.value_dim,
                              Variant::shape.general);
              },
          .suits =
              [](const Problem& problem, const Device& device) {
                return !Variant::shape.is_tall() ||
                       tall_tiles_pay(problem, device, Variant::shape.consumers);
              },
          .workspace = workspace_bytes,
          .prepare =
              [] {
                constexpr int bytes = sizeof(Shared<Variant::shape>);
                RowMap::prepare();
                prepare_queue_kernels();
                cuda::load_kernel(forward_kernel<cuda::Float16, Variant>, bytes);
                cuda::load_kernel(forward_kernel<cuda::BFloat16, Variant>, bytes);
              },
          .run = [](const Problem& problem,
                    const Launch& launch) { launch_forward<Variant>(problem, launch); }};
}

}  // namespace treadle::attention::sm90
