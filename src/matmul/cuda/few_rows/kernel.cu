// Products with up to 16 rows, which take as long as reading the weights does.
#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "cuda/streaming.cuh"
#include "matmul/cuda/few_rows/warp.cuh"
#include "matmul/cuda/finish.cuh"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace streaming {
namespace {

constexpr int threads = warps * cuda::warp_size;
constexpr int blocks_per_sm = 2;

// Where a block's results go. It waits in shared memory, since the main loop needs every register.
struct Corner {
  int64_t out_offset;  // of its product
  int64_t column;
};

// Of each warp, by row and line. No two lanes write to one bank.
template <int groups, int tiles>
using WarpSums = float[warps][groups * group_rows][tiles * tile_lines + 4];

// Adds up the warps that had the same columns.
template <int groups, int tiles>
__device__ __forceinline__ void finish(const Plan& plan, const Corner& corner,
                                       const WarpSums<groups, tiles>& sums) {
  const Product product = plan.problem.first.shifted({.out = corner.out_offset});
  const int splits = 1 << plan.log_splits;
  const unsigned own = threadIdx.x & ((1 << plan.log_block_columns()) - 1);
  const unsigned in_warp = own & ((1 << plan.log_warp_columns) - 1);
  const unsigned line = product.is_gated ? in_warp / 8 * tile_lines + in_warp % 8 : in_warp;
  const unsigned first_warp = own >> plan.log_warp_columns << plan.log_splits;
  const int64_t column = corner.column + own;
  if (column >= product.columns) return;
#pragma unroll 1
  for (int row = threadIdx.x >> plan.log_block_columns(); row < product.rows;
       row += threads >> plan.log_block_columns()) {
    float sum[1] = {};
    float up[1] = {};
#pragma unroll
    for (int split = 0; split < warps; ++split) {
      if (split >= splits) continue;
      sum[0] += sums[first_warp + split][row][line];
      up[0] += sums[first_warp + split][row][line | tile_lines / 2];
    }
    if (!product.epilogue.is_plain()) finish_run(product, row, column, sum, up);
    cuda::write_floats<1>(product.out.dtype, product.out.data, product.out.offset(row, column),
                          sum);
  }
}

// Warps have no second set of registers to load into: others compute while they wait.
template <class Weight, class Input, int groups>
__global__ void __launch_bounds__(threads, blocks_per_sm)
    few_rows_kernel(const __grid_constant__ Plan plan, unsigned first_wave) {
#if __CUDA_ARCH__ >= 800
  constexpr int tiles = tiles_of(sizeof(Input), groups);
  __shared__ WarpSums<groups, tiles> sums;
  __shared__ Corner corner;

  const auto product_blocks = static_cast<unsigned>(plan.product_blocks);
  const Offsets offsets = plan.problem.batch.offsets(blockIdx.x / product_blocks);
  const int64_t column = int64_t{blockIdx.x % product_blocks} << plan.log_block_columns();
  if (threadIdx.x == 0) corner = {offsets.out, column};

  const int index = cuda::uniform(threadIdx.x / cuda::warp_size);
  const int stride = step_depth << plan.log_splits;
  const int own_depth = index * step_depth & (stride - 1);
  Warp<Weight, Input, groups, tiles> warp(
      plan.problem.first.shifted(offsets),
      column + (index >> plan.log_splits << plan.log_warp_columns));
  if (blockIdx.x < first_wave && own_depth == 0) warp.prefetch();
  cuda::wait_for_previous_kernel();
#pragma unroll 1
  for (int first = own_depth; first < static_cast<int>(plan.problem.first.depth); first += stride) {
    warp.step(first);
  }
  cuda::allow_next_kernel();  // any sooner, its blocks would settle unevenly
  warp.store(sums[index]);
  __syncthreads();
  finish<groups, tiles>(plan, corner, sums);
#endif
}

using Entry = void (*)(Plan, unsigned);

// For a's of the weights' type and of float, with one group of rows and with two.
template <class Weight>
constexpr Entry entries[] = {few_rows_kernel<Weight, Weight, 1>, few_rows_kernel<Weight, Weight, 2>,
                             few_rows_kernel<Weight, float, 1>, few_rows_kernel<Weight, float, 2>};

void prepare() {
  for (const Entry entry : entries<cuda::Float16>)
    cuda::load_streaming_kernel(entry, blocks_per_sm);
  for (const Entry entry : entries<cuda::BFloat16>)
    cuda::load_streaming_kernel(entry, blocks_per_sm);
}

void run(const Problem& problem, const Launch& launch) {
  const Plan plan = Plan::of_few_rows(problem);
  const Product& product = plan.problem.first;
  const auto& own =
      product.b.dtype == DType::float16 ? entries<cuda::Float16> : entries<cuda::BFloat16>;
  for (int64_t first = 0; first < product.rows; first += launch_rows) {
    const Plan slice = plan.slice(first);
    cuda::launch_kernel(
        own[(product.is_mixed() ? 2 : 0) + slice.groups() - 1],
        {.blocks = static_cast<unsigned>(slice.blocks()), .threads = threads, .starts_early = true},
        launch, slice, static_cast<unsigned>(blocks_per_sm * launch.device().multiprocessors));
  }
}

bool suits(const Problem& problem, const Device& device) {
  const Plan plan = Plan::of_few_rows(problem);
  if (sm90_thin.refusal(problem, device) == nullptr && sm90_thin.suits(problem, device)) {
    if (plan.problem.first.rows == 1)
      return 8 * plan.blocks() >= 7 * int64_t{device.multiprocessors};
    return plan.groups() == 1 && plan.blocks() > blocks_per_sm * device.multiprocessors;
  }
  const bool rounds = problem.first.precision != Precision::exact;  // and so has faster kernels
  return fills(plan, ceil_div(device.multiprocessors, 2)) &&
         (plan.problem.first.rows <= launch_rows || !rounds);
}

}  // namespace
}  // namespace streaming

constinit const Kernel<Problem> sm80_few_rows{.name = "sm80_few_rows",
                                              .target = Target::cuda,
                                              .refuse = streaming::refuse_few_rows,
                                              .suits = streaming::suits,
                                              .prepare = streaming::prepare,
                                              .run = streaming::run};

}  // namespace treadle::matmul
