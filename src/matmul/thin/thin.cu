// The Hopper kernel for products of few rows, its launch, and its row of the kernel tables.
#include "matmul/kernels.h"
#include "matmul/thin/consumer.cuh"
#include "matmul/thin/producer.cuh"

namespace treadle::matmul {
namespace thin {
namespace {

// A warpgroup for each slab, and then the producer's warp.
constexpr int block_threads(int slabs) { return slabs * warpgroup_size + cuda::warp_size; }

template <class Element, int width>
__global__ void __maxnreg__(registers_for(width))
    thin_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const Division& division = arguments.division;
  const Share share(arguments);
  const int warp = uniform(static_cast<int>(threadIdx.x / cuda::warp_size));
  if (warp == 0 && elect_one()) {
    prefetch_map(arguments.b[0]);
    if (division.slabs > 1) prefetch_map(arguments.b[1]);
#pragma unroll 1
    for (int stage = 0; stage < division.stages; ++stage) {
      shared.full[stage].init(1);
      shared.empty[stage].init(division.slabs * warps_per_group);
    }
    publish_barriers();
  }
  __syncthreads();

  const int group = warp / warps_per_group;
  if (group == division.slabs) {
    if (elect_one()) Producer<width>(arguments, shared, share).run();
    __syncwarp();
    cuda::allow_next_kernel();
    Writer<width>::stand_by(division);
  } else {
    Consumer<Element, width>(arguments, shared, share, group).run();
  }
  if (division.splits > 1) meet_in_cluster();
}

using Instance = void (*)(Arguments);

template <class Element>
Instance instance_for(int rows) {
  switch (width_for(rows)) {
    case 16: return thin_kernel<Element, 16>;
    case 32: return thin_kernel<Element, 32>;
    case 64: return thin_kernel<Element, 64>;
    default: return thin_kernel<Element, most_rows>;
  }
}

void prepare() {
  RowMap::prepare();
  for (int rows = least_width; rows <= most_rows; rows *= 2) {
    cuda::load_kernel(instance_for<cuda::Float16>(rows), most_shared_bytes);
    cuda::load_kernel(instance_for<cuda::BFloat16>(rows), most_shared_bytes);
  }
}

void run(const Problem& problem, const Launch& launch) {
  const Arguments arguments(problem, launch.device());
  const Division& division = arguments.division;
  const int rows = static_cast<int>(problem.first.rows);
  cuda::launch_kernel(problem.first.a.dtype == DType::float16 ? instance_for<cuda::Float16>(rows)
                                                              : instance_for<cuda::BFloat16>(rows),
                      {.blocks = static_cast<unsigned>(division.blocks()),
                       .threads = static_cast<unsigned>(block_threads(division.slabs)),
                       .shared_bytes = static_cast<unsigned>(division.shared_bytes),
                       .cluster = static_cast<unsigned>(division.splits),
                       .starts_early = true},
                      launch, arguments);
}

}  // namespace
}  // namespace thin

constinit const Kernel<Problem> sm90_thin{.name = "sm90_thin",
                                          .target = Target::sm90,
                                          .refuse = thin::refuse,
                                          .suits = thin::pays,
                                          .prepare = thin::prepare,
                                          .run = thin::run};

}  // namespace treadle::matmul
