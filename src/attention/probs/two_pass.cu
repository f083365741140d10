// Attention's weights on any GPU. A block is one warp, which takes a few queries of one head and
// gives each lane a key. It computes the scores twice, so that it needs no memory to keep them in.
#include <algorithm>

#include "attention/probs/kernels.h"
#include "cuda/convert.cuh"
#include "cuda/launch.cuh"

namespace treadle::attention::probs {
namespace {

using cuda::warp_size;

constexpr int tile_rows = 8;
constexpr int64_t max_blocks = 1 << 20;

// Up to `warp_size` channels of some rows. An odd pitch puts the lanes' keys in different banks.
template <int rows>
using Stage = float[rows][warp_size + 1];

// One number for each query of the tile and each lane.
using PerLane = float[tile_rows][warp_size];

// Copies `count` rows from `offset` on, starting at a channel. All else becomes zero.
template <int rows>
__device__ void stage(Stage<rows>& staged, const attention::Problem& call, const View& view,
                      int64_t offset, int count, int first_channel) {
  const int channel = first_channel + threadIdx.x;
  offset += channel * view.channel_stride;
#pragma unroll 4
  for (int row = 0; row < rows; ++row) {
    const bool exists = row < count && channel < call.head_dim;
    staged[row][threadIdx.x] =
        exists ? read_float(view.data, call.dtype, offset + row * view.row_stride) : 0;
  }
}

// Sets q . k for each of `queries` and this lane's key among `keys`.
__device__ void multiply(PerLane& products, const attention::Problem& call, const Head& head,
                         Rows queries, Rows keys) {
  __shared__ Stage<tile_rows> q;
  __shared__ Stage<warp_size> k;
  float sums[tile_rows]{};
  for (int first = 0; first < call.head_dim; first += warp_size) {
    __syncwarp();
    stage(q, call, call.q, head.q_row(queries.first), queries.count, first);
    stage(k, call, call.k, head.k_row(keys.first), keys.count, first);
    __syncwarp();
#pragma unroll 4
    for (int channel = 0; channel < warp_size; ++channel) {
#pragma unroll
      for (int row = 0; row < tile_rows; ++row) {
        sums[row] = fmaf(q[row][channel], k[threadIdx.x][channel], sums[row]);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < tile_rows; ++row) products[row][threadIdx.x] = sums[row];
}

template <class Combine>
__device__ float across_lanes(float value, const Combine& combine) {
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(cuda::all_lanes, value, distance));
  }
  return value;
}

__device__ void write_tile(const Problem& problem, const Head& head, int first_query) {
  // A lane touches only its own column. In registers, every loop over rows would be unrolled.
  __shared__ PerLane products, maximum, sum, factor;

  const attention::Problem& call = problem.call;
  const int lane = threadIdx.x;
  const int rows = min(tile_rows, problem.queries - first_query);
  const Rows live{first_query, min(rows, head.sequence().queries.count - first_query)};
  const Band band = head.sequence().band.from(first_query);
  const int begin = band.key_begin(0);
  const int end = live.count > 0 ? band.key_end(live.count - 1) : begin;
  const auto score = [&](int row, int key) {
    return head.score(products[row][lane], first_query + row, key);
  };

  // Each lane's maximum and sum
  for (int row = 0; row < rows; ++row) {
    maximum[row][lane] = -INFINITY;
    sum[row][lane] = products[row][lane] = 0;
  }
  for (int first = begin; first < end; first += warp_size) {
    multiply(products, call, head, live, {first, end - first});
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const float latest = score(row, first + lane);
      const float top = fmaxf(maximum[row][lane], latest);
      sum[row][lane] = sum[row][lane] * head.exponential(maximum[row][lane], top) +
                       head.exponential(latest, top);
      maximum[row][lane] = top;
    }
  }

  // Each row's
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    const float top =
        across_lanes(maximum[row][lane], [](float a, float b) { return fmaxf(a, b); });
    const float share = sum[row][lane] * head.exponential(maximum[row][lane], top);
    factor[row][lane] =
        head.factor(top, across_lanes(share, [](float a, float b) { return a + b; }));
    maximum[row][lane] = top;
  }

  // The weights, in steps of which one starts at `begin`
  for (int first = begin - round_up(begin, warp_size); first < problem.keys; first += warp_size) {
    if (first >= begin && first < end) multiply(products, call, head, live, {first, end - first});
    const int key = first + lane;
    if (key < 0 || key >= problem.keys) continue;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const float exponential = head.exponential(score(row, key), maximum[row][lane]);
      const float weight = head.weight(exponential, factor[row][lane], first_query + row, key);
      cuda::write_floats<1>(call.out_dtype, static_cast<std::byte*>(call.out.data),
                            head.out_row(first_query + row) + key * call.out.channel_stride,
                            &weight);
    }
  }
}

__global__ void __launch_bounds__(warp_size)
    two_pass(const __grid_constant__ Problem problem, int64_t jobs, Fault* fault) {
  const int tiles = ceil_div(problem.queries, tile_rows);
  const int heads = problem.call.heads;
  for (int64_t job = blockIdx.x; job < jobs; job += gridDim.x) {
    const Head head(problem.call, static_cast<int>(job / tiles / heads),
                    static_cast<int>(job / tiles % heads));
    if (head.sequence().fault != Fault::none) *fault = head.sequence().fault;
    write_tile(problem, head, static_cast<int>(job % tiles) * tile_rows);
  }
}

void prepare() { cuda::load_kernel(two_pass); }

void run(const Problem& problem, const Launch& launch) {
  const int64_t jobs =
      int64_t{problem.call.batch} * problem.call.heads * ceil_div(problem.queries, tile_rows);
  const cuda::Grid grid{.blocks = static_cast<unsigned>(std::min(jobs, max_blocks)),
                        .threads = warp_size};
  cuda::launch_kernel(two_pass, grid, launch, problem, jobs, cuda::fault_flag_of(launch));
}

}  // namespace

const Kernel<Problem> cuda_two_pass{
    .name = "cuda_two_pass", .target = Target::cuda, .prepare = prepare, .run = run};

}  // namespace treadle::attention::probs
