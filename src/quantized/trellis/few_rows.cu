// Products of EXL3 weights with up to 64 rows, in two launches. The first rotates the inputs,
// decodes and multiplies. The second adds up the slices, rotates the results and finishes them.
#include <algorithm>

#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "matmul/cuda/finish.cuh"
#include "quantized/kernels.h"
#include "quantized/trellis/rotate.cuh"
#include "quantized/trellis/warp.cuh"

namespace treadle::quantized {
namespace trellis {
namespace {

template <class Book, class Rate, int groups>
__global__ void __launch_bounds__(most_warps(groups) * cuda::warp_size, 1)
    multiply_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan,
                    float* sums) {
#if __CUDA_ARCH__ >= 800
  using Ring = Ring<Rate::pitch>;
  constexpr int run_rows = groups * group_rows;
  constexpr int rows_at_once = 2 * groups;  // that a warp rotates
  extern __shared__ __align__(128) std::byte shared[];
  auto* const rotated = reinterpret_cast<RotatedRun*>(shared + plan.warps * Ring::bytes);

  const int index = cuda::uniform(threadIdx.x / cuda::warp_size);
  const Plan::Share share = plan.share(blockIdx.x);
  const Weight& weight = problem.projection(share.projection);
  const int rows = min(plan.rows - share.first_row, run_rows);
  const int first_run = share.slice * plan.slice_runs;
  const int runs = min(plan.runs - first_run, plan.slice_runs);
  const int column = share.first_column + index * warp_columns;
  const bool has_columns = column < plan.padded_columns;
  Ring ring(shared + index * Ring::bytes, weight, first_run, column);
  float* const target = cuda::unhoisted(
      sums + plan.sums_offset(share.projection, share.slice, share.first_row) + column);
  if (has_columns) {
    cuda::wait_for_previous_kernel();  // in a branch, or ptxas moves it above the set-up
    ring.fill();
  }

  // The block rotates its inputs while the first tiles arrive.
  cuda::wait_for_previous_kernel();
#pragma unroll 1
  for (unsigned task = index; task < runs * ceil_div(rows, rows_at_once); task += plan.warps) {
    const int run = task % runs;
    const int row = task / runs * rows_at_once;
    rotate_inputs<Book, rows_at_once>(problem, weight, share.first_row + row, first_run + run,
                                      rotated + run * run_rows + row);
  }
  __syncthreads();
  if (!has_columns) return;

  Warp<Book, Rate, groups> warp(weight, rotated, runs);
#pragma unroll 1
  for (int run = 0; run < runs; ++run) {
    warp.add_run(ring, rotated + run * run_rows, run + 1 == runs);
  }
  cuda::allow_next_kernel();  // any sooner, its blocks would settle unevenly
  warp.store(rotated, runs, target, plan.padded_columns, rows);
  cuda::wait_for_own_copies();
#endif
}

constexpr int finish_warps = 4;
constexpr int slices_at_once = 8;

struct Results {
  matmul::Product product;  // without its operands
  const uint16_t* svh[2];
};

// The lane's four columns of one projection, B(the sum of the slices) * svh.
__device__ __forceinline__ void project(const Plan& plan, const float* sums, const uint16_t* svh,
                                        float (&results)[lane_values]) {
  using Part = cuda::Pack<float, lane_values>;
  uint16_t factors[lane_values];
#pragma unroll
  for (int i = 0; i < lane_values; ++i) factors[i] = svh[i];

  const int64_t stride = plan.sums_offset(0, 1, 0);
  std::array<float, lane_values> values{};
#pragma unroll 1
  for (int left = plan.slices; left > 0; left -= slices_at_once) {
    Part parts[slices_at_once] = {};
#pragma unroll
    for (int slice = 0; slice < slices_at_once; ++slice, sums += stride) {
      if (slice < left) parts[slice] = *reinterpret_cast<const Part*>(sums);
    }
#pragma unroll
    for (int i = 0; i < slices_at_once * lane_values; ++i) {
      values[i % lane_values] += parts[i / lane_values][i % lane_values];
    }
  }
#pragma unroll
  for (int i = 0; i < lane_values; ++i) values[i] *= exl3::rotation_norm;
  rotate(values);
#pragma unroll
  for (int i = 0; i < lane_values; ++i) {
    results[i] = values[i] * from_float16(factors[i]);
  }
}

// A warp takes one run of one row.
__global__ void __launch_bounds__(finish_warps* cuda::warp_size)
    finish_kernel(const __grid_constant__ Results results, const __grid_constant__ Plan plan,
                  const float* sums) {
  cuda::allow_next_kernel();
  const matmul::Product& product = results.product;
  const unsigned task = blockIdx.x * finish_warps + cuda::uniform(threadIdx.x / cuda::warp_size);
  const int row = task % plan.rows;
  const int column =
      task / plan.rows * exl3::rotation + threadIdx.x % cuda::warp_size * lane_values;
  cuda::wait_for_previous_kernel();
  if (cuda::uniform(column) >= plan.padded_columns) return;

  float values[lane_values];
  float ups[lane_values] = {};
  project(plan, sums + plan.sums_offset(0, 0, row) + column, results.svh[0] + column, values);
  if (product.is_gated) {
    project(plan, sums + plan.sums_offset(1, 0, row) + column, results.svh[1] + column, ups);
  }
  if (column >= product.columns) return;
  if (!product.epilogue.is_plain()) matmul::finish_run(product, row, column, values, ups);
#pragma unroll
  for (int i = 0; i < lane_values; ++i) {
    if (column + i >= product.columns) break;
    cuda::write_floats<1>(product.out.dtype, product.out.data, product.out.offset(row, column + i),
                          &values[i]);
  }
}

using Entry = void (*)(Problem, Plan, float*);

// For any rate and for four bits, with one group of rows and with two.
template <class Book>
constexpr Entry entries[] = {multiply_kernel<Book, AnyRate, 1>, multiply_kernel<Book, AnyRate, 2>,
                             multiply_kernel<Book, FourBits, 1>,
                             multiply_kernel<Book, FourBits, 2>};

void prepare() {
  const int shared_bytes = shared_bytes_limit(cuda::shared_bytes_per_sm());
  for (const Entry entry : entries<Halves>) cuda::load_kernel(entry, shared_bytes);
  for (const Entry entry : entries<ByteSum>) cuda::load_kernel(entry, shared_bytes);
  cuda::load_kernel(finish_kernel);
}

void run(const Problem& problem, const Launch& launch) {
  const Plan plan(problem, launch.device());
  auto* const sums = static_cast<float*>(launch.workspace);

  // With half of the shared memory, no two blocks settle on one multiprocessor.
  const int shared_bytes = std::max(plan.shared_bytes(), launch.device().shared_bytes_per_sm / 2);
  const auto& own = problem.weight.codebook.sums_bytes() ? entries<ByteSum> : entries<Halves>;
  cuda::launch_kernel(own[(plan.has_four_bits ? 2 : 0) + plan.groups() - 1],
                      {.blocks = static_cast<unsigned>(plan.blocks()),
                       .threads = static_cast<unsigned>(plan.warps * cuda::warp_size),
                       .shared_bytes = static_cast<unsigned>(shared_bytes),
                       .starts_early = true},
                      launch, problem, plan, sums);

  const Results results{{.rows = problem.rows,
                         .columns = problem.columns,
                         .out = problem.out,
                         .is_gated = problem.is_gated,
                         .epilogue = problem.epilogue},
                        {problem.weight.svh, problem.up.svh}};
  const int tasks = plan.rows * (plan.padded_columns / exl3::rotation);
  cuda::launch_kernel(finish_kernel,
                      {.blocks = static_cast<unsigned>(ceil_div(tasks, finish_warps)),
                       .threads = finish_warps * cuda::warp_size,
                       .starts_early = true},
                      launch, results, plan, sums);
}

}  // namespace
}  // namespace trellis

constinit const Kernel<Problem> sm80_exl3_few_rows{.name = "sm80_exl3_few_rows",
                                                   .target = Target::cuda,
                                                   .refuse = trellis::refuse_few_rows,
                                                   .workspace = trellis::few_rows_workspace,
                                                   .prepare = trellis::prepare,
                                                   .run = trellis::run};

}  // namespace treadle::quantized
