// Merges attention results on the GPU. A thread sums `width` channels of a row over the parts.
#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "merge/cuda/packs.h"
#include "merge/kernels.h"

namespace treadle::merge {
namespace {

constexpr int threads = 128;

struct Params {
  Problem problem;
  Index origin;
  cuda::Walk<axis_count> walk;
};
static_assert(sizeof(Params) <= 4096, "the limit on a kernel's parameters");

template <int width>
__global__ void __launch_bounds__(threads) blend_kernel(const __grid_constant__ Params params) {
  cuda::allow_next_kernel();
  const uint32_t pack = blockIdx.x * threads + threadIdx.x;
  Index index = params.walk.locate<1>(pack, 0)[0];
#pragma unroll
  for (int axis = 0; axis < axis_count; ++axis) index[axis] += params.origin[axis];

  cuda::wait_for_previous_kernel();
  if (pack >= params.walk.packs()) return;
  float sums[width]{};
  const float factor = params.problem.weigh(index, [&](const Part& part, float weight) {
    float values[width];
    cuda::read_floats<width>(part.dtype, part.out.data, part.out.offset(index), values);
#pragma unroll
    for (int at = 0; at < width; ++at) sums[at] = fmaf(weight, values[at], sums[at]);
  });
#pragma unroll
  for (float& sum : sums) sum *= factor;
  const Part& result = params.problem.result;
  cuda::write_floats<width>(result.dtype, result.out.data, result.out.offset(index), sums);
}

template <int width>
void run(const Problem& problem, const Launch& launch) {
  cuda::for_each_slice(cuda::Slice<axis_count>{problem.indices()}, [&](const auto& slice) {
    const Params params{.problem = problem, .origin = slice.origin, .walk = {slice.loops, width}};
    const cuda::Grid grid{
        .blocks = ceil_div(params.walk.packs(), threads), .threads = threads, .starts_early = true};
    cuda::launch_kernel(blend_kernel<width>, grid, launch, params);
  });
}

const char* refuse_dense(const Problem& problem, const Device& /*device*/) {
  return refuse_packs(problem);
}

template <int width>
void prepare() {
  cuda::load_kernel(blend_kernel<width>);
}

}  // namespace

const Kernel<Problem> cuda_dense{.name = "cuda_dense",
                                 .target = Target::cuda,
                                 .refuse = refuse_dense,
                                 .prepare = prepare<dense_width>,
                                 .run = run<dense_width>};

const Kernel<Problem> cuda_strided{
    .name = "cuda_strided", .target = Target::cuda, .prepare = prepare<1>, .run = run<1>};

}  // namespace treadle::merge
