// Products with up to 16 rows, which take as long as reading the weights does.
#include <algorithm>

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
  unsigned column;
};

// Of each warp, by row and line. No two lanes write to one bank.
template <Step step>
using WarpSums = float[warps][step.groups * group_rows][step.tiles * tile_lines + 4];

// Adds up the warps that had the same columns.
template <Step step, bool is_plain>
__device__ __forceinline__ void finish(const Plan& plan, const Corner& corner,
                                       const WarpSums<step>& sums) {
  const Product& product = plan.problem.first;
  const unsigned own = threadIdx.x & ((1 << plan.log_block_columns()) - 1);
  const unsigned in_warp = own & ((1 << plan.log_warp_columns) - 1);
  const unsigned line = is_plain ? in_warp : in_warp * product.projections();
  const unsigned first_warp = own >> plan.log_warp_columns << plan.log_splits;
  const unsigned column = corner.column + own;
  if (column >= static_cast<unsigned>(product.columns)) return;
#pragma unroll 1
  for (unsigned row = threadIdx.x >> plan.log_block_columns();
       row < static_cast<unsigned>(product.rows); row += threads >> plan.log_block_columns()) {
    float sum[1] = {};
    float up[1] = {};
#pragma unroll
    for (int split = 0; split < warps; ++split) {
      if (split >= 1 << plan.log_splits) continue;
      sum[0] += sums[first_warp + split][row][line];
      up[0] += sums[first_warp + split][row][line | 1];
    }
    if constexpr (!is_plain) {
      finish_run(product.shifted({.out = corner.out_offset}), row, column, sum, up);
    }
    cuda::write_floats<1>(product.out.dtype, product.out.data,
                          corner.out_offset + product.out.offset(row, column), sum);
  }
}

// Warps have no second set of registers to load into: others compute while they wait. The step
// comes as its members, since nvcc cannot launch a kernel whose template argument is a struct.
template <class Weight, class Input, int groups, int tiles, int depth>
__global__ void __launch_bounds__(threads, blocks_per_sm)
    few_rows_kernel(const __grid_constant__ Plan plan, unsigned first_wave) {
#if __CUDA_ARCH__ >= 800
  constexpr Step step{groups, tiles, depth};
  __shared__ WarpSums<step> sums;
  __shared__ Corner corner;

  Offsets offsets{};
  unsigned block = blockIdx.x;  // of its product
  if (plan.problem.batch.rank > 0) {
    const auto product_blocks = static_cast<unsigned>(plan.product_blocks);
    offsets = plan.problem.batch.offsets(block / product_blocks);
    block %= product_blocks;
  }
  if (threadIdx.x == 0) corner = {offsets.out, block << plan.log_block_columns()};

  const int index = cuda::uniform(threadIdx.x / cuda::warp_size);
  const int stride = step.depth << plan.log_splits;
  const int own_depth = index * step.depth & (stride - 1);
  const int first_pair = plan.team_of(block, index) * (tiles * tile_lines / 2);
  Warp<Weight, Input, step> warp(plan, offsets, first_pair, own_depth);
  if (blockIdx.x < first_wave && own_depth == 0) warp.prefetch();
  cuda::wait_for_previous_kernel();
  if constexpr (step != wide_step) {  // which is for lines that take one step
#pragma unroll 1
    for (; warp.has(step.depth); warp.advance(stride)) warp.template take_step<true>();
  }
  if (warp.has(1)) warp.template take_step<false>();
  cuda::allow_next_kernel();  // any sooner, its blocks would settle unevenly
  warp.store(sums[index]);
  __syncthreads();
  // In one path, plain products would wait for the epilogue's addresses, with no load in flight.
  if (plan.is_plain) return finish<step, true>(plan, corner, sums);
  finish<step, false>(plan, corner, sums);
#endif
}

using Entry = void (*)(Plan, unsigned);

struct Variant {
  Step step;
  bool is_mixed;
  Entry entry;
};

template <class Weight, class Input, Step step>
constexpr Variant variant{step, std::is_same_v<Input, float>,
                          few_rows_kernel<Weight, Input, step.groups, step.tiles, step.depth>};

template <class Weight>
constexpr Variant variants[] = {
    variant<Weight, Weight, deep_step>, variant<Weight, Weight, wide_step>,
    variant<Weight, Weight, tall_step>, variant<Weight, float, float_step>,
    variant<Weight, float, tall_step>};

Entry entry_of(const Product& product) {
  const auto& own =
      product.b.dtype == DType::float16 ? variants<cuda::Float16> : variants<cuda::BFloat16>;
  const auto fits = [&](const Variant& variant) {
    return variant.step == step_of(product) && variant.is_mixed == product.is_mixed();
  };
  return std::ranges::find_if(own, fits)->entry;
}

void prepare() {
  for (const auto* own : {&variants<cuda::Float16>, &variants<cuda::BFloat16>}) {
    for (const Variant& variant : *own) cuda::load_streaming_kernel(variant.entry, blocks_per_sm);
  }
}

void run(const Problem& problem, const Launch& launch) {
  const Plan plan = Plan::of_few_rows(problem);
  for (int64_t first = 0; first < plan.problem.first.rows; first += launch_rows) {
    const Plan slice = plan.slice(first);
    cuda::launch_kernel(
        entry_of(slice.problem.first),
        {.blocks = static_cast<unsigned>(slice.blocks()), .threads = threads, .starts_early = true},
        launch, slice, static_cast<unsigned>(blocks_per_sm * launch.device().multiprocessors));
  }
}

// Its blocks take longer than those of `sm90_thin` to start and to finish, and read faster between.
bool beats_thin(const Plan& plan, const Device& device) {
  constexpr int long_depth = 4096;
  constexpr int64_t many_weights = 1 << 18;  // for each multiprocessor
  const Product& product = plan.problem.first;
  if (product.rows > group_rows) return false;
  if (product.depth >= long_depth) return plan.blocks() > device.multiprocessors;
  const int64_t weights =
      (plan.blocks() << plan.log_block_columns()) * product.projections() * product.depth;
  return product.depth % step_of(product).depth == 0 &&
         weights >= many_weights * device.multiprocessors;
}

bool suits(const Problem& problem, const Device& device) {
  const Plan plan = Plan::of_few_rows(problem);
  if (sm90_thin.refusal(problem, device) == nullptr && sm90_thin.suits(problem, device)) {
    return beats_thin(plan, device);
  }
  const bool rounds = problem.first.precision != Precision::exact;  // and so has faster kernels
  return fills(plan, device) && (plan.problem.first.rows <= launch_rows || !rounds);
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
