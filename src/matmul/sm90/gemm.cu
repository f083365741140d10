// The Hopper matmul kernel, its launch, and its rows of the kernel tables.
#include <algorithm>

#include "matmul/kernels.h"
#include "matmul/sm90/consumer.cuh"
#include "matmul/sm90/division.h"
#include "matmul/sm90/producer.cuh"

namespace treadle::matmul {
namespace sm90 {
namespace {

template <class Element, int width>
__global__ void __launch_bounds__(block_threads, 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<width>*>(memory);
  if (threadIdx.x == 0) {
    shared.pipeline.init(pair_blocks * consumer_warps);
    publish_barriers();
  }
  sync_cluster();
  cuda::allow_next_kernel();

  const int warp = uniform(static_cast<int>(threadIdx.x / cuda::warp_size));
  if (warp < warps_per_group) {
    shrink_registers<producer_registers>();
    if (warp == 0 && elect_one()) Producer<width>(arguments, shared).run();
  } else {
    grow_registers<consumer_registers>();
    Consumer<Element, width>(arguments, shared, warp - warps_per_group).run();
  }
}

template <int width>
void prepare() {
  RowMap::prepare();
  cuda::load_kernel(gemm_kernel<cuda::Float16, width>, sizeof(Shared<width>));
  cuda::load_kernel(gemm_kernel<cuda::BFloat16, width>, sizeof(Shared<width>));
}

template <int width>
void multiply(const Problem& problem, const Launch& launch) {
  const Arguments arguments(problem, width);
  const auto clusters =
      std::min<unsigned>(arguments.schedule.pairs(), clusters_of(launch.device()));
  cuda::launch_kernel(problem.first.a.dtype == DType::float16 ? gemm_kernel<cuda::Float16, width>
                                                              : gemm_kernel<cuda::BFloat16, width>,
                      {.blocks = clusters * pair_blocks,
                       .threads = block_threads,
                       .shared_bytes = sizeof(Shared<width>),
                       .cluster = pair_blocks,
                       .starts_early = true},
                      launch, arguments);
}

void prepare_both() {
  prepare<wide>();
  prepare<narrow>();
}

void multiply_divided(const Problem& problem, const Launch& launch) {
  const Extent extent = extent_of(problem);
  const int first = divide(extent, clusters_of(launch.device())).wide_columns;
  multiply<wide>(columns_of(problem, 0, first), launch);
  if (first < extent.columns) {
    multiply<narrow>(columns_of(problem, first, extent.columns - first), launch);
  }
}

bool narrow_pays(const Problem& problem, const Device& device) {
  return pays(problem, device) && narrow_tiles_pay(extent_of(problem), clusters_of(device));
}

}  // namespace
}  // namespace sm90

constinit const Kernel<Problem> sm90_narrow{.name = "sm90_narrow",
                                            .target = Target::sm90,
                                            .refuse = sm90::refuse,
                                            .suits = sm90::narrow_pays,
                                            .prepare = sm90::prepare<sm90::narrow>,
                                            .run = sm90::multiply<sm90::narrow>};

constinit const Kernel<Problem> sm90_wide{.name = "sm90_wide",
                                          .target = Target::sm90,
                                          .refuse = sm90::refuse,
                                          .suits = sm90::pays,
                                          .prepare = sm90::prepare_both,
                                          .run = sm90::multiply_divided};

}  // namespace treadle::matmul
