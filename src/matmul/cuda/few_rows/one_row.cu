// Products with one row, read as a copy would read them: in many small blocks, each of whose loads
// takes 512 neighbouring bytes. One row leaves the tensor cores nothing to gain.
#include <bit>
#include <type_traits>

#include "cuda/convert.cuh"
#include "cuda/lane_sum.cuh"
#include "cuda/pack.cuh"
#include "cuda/streaming.cuh"
#include "matmul/cuda/few_rows/inputs.cuh"
#include "matmul/cuda/few_rows/plan.h"
#include "matmul/cuda/finish.cuh"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace streaming::one_row {
namespace {

constexpr int threads = warps * cuda::warp_size;
constexpr int load_depth = lane_depth * cuda::warp_size;
constexpr int step_loads = step_depth / load_depth;

// As many as the registers allow.
template <class Input>
constexpr int blocks_per_sm = std::is_same_v<Input, float> ? 5 : 6;

// A warp's product of the row with one line of each side. `Input` is a's type: the weights', or
// float.
template <class Weight, class Input>
class Warp {
 public:
  __device__ Warp(const Plan& plan, int pair) {
    const Product& product = plan.problem.first;
    const int own_depth = lane_depth * lane();
#pragma unroll
    for (int line = 0; line < lines; ++line) {
      lines_[line] = reinterpret_cast<const Weight*>(plan.sides[line].line(pair)) + own_depth;
    }
    row_ = reinterpret_cast<const Input*>(product.a.data) + own_depth;
    depth_ = static_cast<int>(product.depth) - own_depth;
    rounds_ = plan.rounds;
  }

  __device__ __forceinline__ void step(int first) {
    uint4 weights[step_loads][lines];
#pragma unroll
    for (int line = 0; line < lines; ++line) {
#pragma unroll
      for (int load = 0; load < step_loads; ++load) {
        const int place = first + load * load_depth;
        weights[load][line] = cuda::load_chunk_once(lines_[line] + place, place >= depth_);
      }
    }
    Inputs<Input> inputs[step_loads];
#pragma unroll
    for (int load = 0; load < step_loads; ++load) {
      const int place = first + load * load_depth;
      inputs[load] = load_inputs(row_ + place, place >= depth_);
    }
    __syncwarp();  // or ptxas puts some of those loads behind the first products
    if (rounds_) {
#pragma unroll
      for (Inputs<Input>& own : inputs) round_to<Weight>(own);
    }

#pragma unroll
    for (int load = 0; load < step_loads; ++load) {
#pragma unroll
      for (int at = 0; at < lane_depth; ++at) {
#pragma unroll
        for (int line = 0; line < lines; ++line) {
          sums_[line] =
              fmaf(std::bit_cast<Weights>(weights[load][line])[at], inputs[load][at], sums_[line]);
        }
      }
    }
  }

  // The halves of the warp first trade sums, so that each has only one line to add up.
  __device__ __forceinline__ void store(float (&by_line)[lines]) const {
    constexpr int half = cuda::warp_size / 2;
    const bool is_upper = lane() >= half;
    const float taken = __shfl_xor_sync(cuda::all_lanes, is_upper ? sums_[0] : sums_[1], half);
    const float sum = cuda::lane_sum<half>((is_upper ? sums_[1] : sums_[0]) + taken);
    if (lane() % half == 0) by_line[lane() / half] = sum;
  }

 private:
  using Weights = cuda::Pack<Weight, lane_depth>;

  __device__ __forceinline__ static int lane() { return threadIdx.x % cuda::warp_size; }

  const Weight* lines_[lines];
  const Input* row_;
  int depth_;  // from this lane's first place on
  bool rounds_;
  float sums_[lines] = {};
};

// Adds up the warps that had the same columns. A thread takes each column.
__device__ __forceinline__ void finish(const Plan& plan, const float (&sums)[warps][lines]) {
  if (threadIdx.x >> plan.log_block_columns() != 0) return;
  const Product& product = plan.problem.first;
  const unsigned column = (blockIdx.x << plan.log_block_columns()) + threadIdx.x;
  if (column >= product.columns) return;
  const unsigned line = (threadIdx.x & ((1 << plan.log_warp_columns) - 1)) * product.projections();
  const unsigned first_warp = threadIdx.x >> plan.log_warp_columns << plan.log_splits;
  float sum[1] = {};
  float up[1] = {};
#pragma unroll
  for (int split = 0; split < warps; ++split) {
    if (split >= 1 << plan.log_splits) continue;
    sum[0] += sums[first_warp + split][line];
    up[0] += sums[first_warp + split][line | 1];
  }
  if (!plan.is_plain) finish_run(product, 0, column, sum, up);
  cuda::write_floats<1>(product.out.dtype, product.out.data, product.out.offset(0, column), sum);
}

template <class Weight, class Input>
__global__ void __launch_bounds__(threads, cuda::compiled_version >= 80 ? blocks_per_sm<Input> : 1)
    one_row_kernel(const __grid_constant__ Plan plan) {
#if __CUDA_ARCH__ >= 800
  __shared__ float sums[warps][lines];
  const int index = cuda::uniform(threadIdx.x / cuda::warp_size);
  const int stride = step_depth << plan.log_splits;
  const int own_depth = index * step_depth & (stride - 1);
  Warp<Weight, Input> warp(plan, plan.team_of(blockIdx.x, index));
  cuda::wait_for_previous_kernel();
#pragma unroll 1
  for (int first = own_depth; first < static_cast<int>(plan.problem.first.depth); first += stride) {
    warp.step(first);
  }
  cuda::allow_next_kernel();
  warp.store(sums[index]);
  __syncthreads();
  finish(plan, sums);
#endif
}

using Entry = void (*)(Plan);

// For a's of the weights' type and of float.
template <class Weight>
constexpr Entry entries[] = {one_row_kernel<Weight, Weight>, one_row_kernel<Weight, float>};

template <class Weight>
void load_entries() {
  cuda::load_streaming_kernel(entries<Weight>[0], blocks_per_sm<Weight>);
  cuda::load_streaming_kernel(entries<Weight>[1], blocks_per_sm<float>);
}

void prepare() {
  load_entries<cuda::Float16>();
  load_entries<cuda::BFloat16>();
}

void run(const Problem& problem, const Launch& launch) {
  const Plan plan = Plan::of_one_row(problem);
  const Product& product = plan.problem.first;
  const auto& own =
      product.b.dtype == DType::float16 ? entries<cuda::Float16> : entries<cuda::BFloat16>;
  cuda::launch_kernel(
      own[product.is_mixed() ? 1 : 0],
      {.blocks = static_cast<unsigned>(plan.blocks()), .threads = threads, .starts_early = true},
      launch, plan);
}

// Shorter lines would leave lanes idle.
bool suits(const Problem& problem, const Device& device) {
  const Plan plan = Plan::of_one_row(problem);
  return plan.problem.first.depth >= step_depth && fills(plan, device);
}

}  // namespace
}  // namespace streaming::one_row

constinit const Kernel<Problem> sm80_one_row{.name = "sm80_one_row",
                                             .target = Target::cuda,
                                             .refuse = streaming::refuse_one_row,
                                             .suits = streaming::one_row::suits,
                                             .prepare = streaming::one_row::prepare,
                                             .run = streaming::one_row::run};

}  // namespace treadle::matmul
