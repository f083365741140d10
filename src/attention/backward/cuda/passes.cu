#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/alignment.h"
#include "attention/backward/cuda/passes.h"
#include "attention/cuda/faults.cuh"
#include "attention/cuda/slots.h"
#include "cuda/convert.cuh"
#include "cuda/instructions.cuh"
#include "cuda/lane_sum.cuh"
#include "cuda/launch.cuh"

namespace treadle::attention::backward {
namespace {

constexpr int threads = 256;
constexpr int sink_threads = 1024;
constexpr int64_t max_blocks = 1 << 22;  // they take more jobs than this in turns

// A team of neighbouring threads shares a row, `pack` channels to a thread.
constexpr int team = 8;
constexpr int teams = threads / team;
constexpr int pack = 8;
constexpr int dot_lanes = 4;
constexpr int tile_rows = threads / dot_lanes;

struct Params {
  Problem problem;
  Scratch scratch;
  bool in_packs;  // whether the tensors that this kernel walks have dense rows of aligned packs
  int job_heads;
  SumOrder order;
  Fault* fault;
};

__device__ int own_team() { return static_cast<int>(threadIdx.x / team); }
__device__ int member() { return static_cast<int>(threadIdx.x % team); }

__device__ void begin_kernel() {
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();
}

// This thread's share of one row's d_out . out, which `dot_lanes` threads compute.
template <class Element, int width>
__device__ float share_of_dot(const Problem& problem, int batch, int row, int head) {
  using Pack = cuda::Pack<Element, width>;
  constexpr int at_once = sizeof(Pack) == cuda::widest_access ? 4 : 1;
  constexpr int step = dot_lanes * width;
  const auto load = [&](const View& view, int channel) {
    return Pack::load(reinterpret_cast<std::byte*>(view.at<Element>(batch, row, head)),
                      channel * (width == 1 ? view.channel_stride : 1));
  };
  const int channels = problem.forward.value_dim;
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x % dot_lanes * width; first < channels; first += at_once * step) {
    // All loads start before any is waited for.
    Pack out[at_once]{};
    Pack d_out[at_once]{};
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
      if (first + i * step >= channels) continue;
      out[i] = load(problem.forward.out, first + i * step);
      d_out[i] = load(problem.d_out, first + i * step);
    }
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
#pragma unroll
      for (int at = 0; at < width; ++at) sum += out[i][at] * d_out[i][at];
    }
  }
  return sum;
}

template <int width>
__device__ float share_of_any_dot(const Problem& problem, int batch, int row, int head) {
  const DType dtype = problem.forward.out_dtype;
  if (dtype == DType::float16) return share_of_dot<cuda::Float16, width>(problem, batch, row, head);
  if (dtype == DType::float32) return share_of_dot<float, width>(problem, batch, row, head);
  return share_of_dot<cuda::BFloat16, width>(problem, batch, row, head);
}

__device__ void start_tile(const Params& params, const QueryTile& tile, int head) {
  const Problem& problem = params.problem;
  const Scratch& scratch = params.scratch;
  const int64_t first = scratch.index(tile.batch, tile.queries.first, head);
  const auto own = static_cast<int>(threadIdx.x / dot_lanes);
  const auto lane = static_cast<int>(threadIdx.x % dot_lanes);
  const int row = tile.queries.first + own;

  if (!scratch.needs.rounds_sums) {
    auto* const sums = reinterpret_cast<float4*>(scratch.sums + first * scratch.needs.sum_width);
    const int count = tile.queries.count * scratch.needs.sum_width / 4;
#pragma unroll 1
    for (int at = threadIdx.x; at < count; at += threads) sums[at] = {};
  } else if (own >= tile.live || tile.band.key_begin(own) == tile.band.key_end(own)) {
    const int channels = own < tile.queries.count ? problem.forward.head_dim : 0;
#pragma unroll 1
    for (int at = lane * pack; at < channels; at += dot_lanes * pack) {
      *reinterpret_cast<uint4*>(problem.dq.at<uint16_t>(tile.batch, row, head) + at) = {};
    }
  }

  float lse = -INFINITY;
  float d_lse = 0;
  float dot = 0;
  if (own < tile.live) {
    lse = *problem.forward.lse.at<float>(tile.batch, row, head);
    if (problem.d_lse.data != nullptr) d_lse = *problem.d_lse.at<float>(tile.batch, row, head);
    dot = params.in_packs ? share_of_any_dot<pack>(problem, tile.batch, row, head)
                          : share_of_any_dot<1>(problem, tile.batch, row, head);
  }
  dot = cuda::lane_sum<dot_lanes>(dot);
  if (own < tile.queries.count && lane == 0) {
    scratch.terms[first + own] = RowTerms::of(lse, dot, d_lse);
  }
}

// For the whole grid.
template <class Value>
__device__ void clear(Value* values, int64_t count) {
#pragma unroll 1
  for (int64_t at = blockIdx.x * threads + threadIdx.x; at < count; at += gridDim.x * threads) {
    values[at] = {};
  }
}

// A job is a tile of the queries of `job_heads` heads.
__global__ void __launch_bounds__(threads, 4) start_rows(const __grid_constant__ Params params) {
  const attention::Problem& forward = params.problem.forward;
  const Slots<tile_rows> slots(forward);
  const int runs = ceil_div(forward.heads, params.job_heads);
  begin_kernel();

#pragma unroll 1
  for (int64_t job = blockIdx.x; job < slots.count() * runs; job += gridDim.x) {
    const QueryTile tile = slots[job / runs];
    const int first = static_cast<int>(job % runs) * params.job_heads;
    const int end = tile.queries.count > 0 ? min(first + params.job_heads, forward.heads) : 0;
#pragma unroll 1
    for (int head = first; head < end; ++head) start_tile(params, tile, head);
  }
  const Scratch& scratch = params.scratch;
  const int width = scratch.needs.rounds_sums ? 0 : scratch.needs.sum_width;
  clear(scratch.counters, scratch.needs.counters);
  clear(scratch.terms + scratch.rows, Scratch::spare_rows);
  clear(reinterpret_cast<float4*>(scratch.sums + scratch.rows * width),
        Scratch::spare_rows * width / 4);
  check_sequences(forward, params.fault);
}

// A job is one row of the bias for each warp.
__global__ void __launch_bounds__(threads) clear_bias(const ScoreGradient bias) {
  constexpr int warps = threads / cuda::warp_size;
  begin_kernel();

#pragma unroll 1
  for (int64_t row = blockIdx.x * warps + threadIdx.x / cuda::warp_size;
       row < int64_t{bias.batch} * bias.heads * bias.queries; row += gridDim.x * warps) {
    const int64_t matrix = row / bias.queries;
    float* const first =
        bias.at(static_cast<int>(matrix / bias.heads), static_cast<int>(matrix % bias.heads),
                static_cast<int>(row % bias.queries));
    for (int key = threadIdx.x % cuda::warp_size; key < bias.keys; key += cuda::warp_size) {
      first[key * bias.key_stride] = 0;
    }
  }
}

// A row's sums of the channels from `channel` on.
__device__ void read_sums(const Scratch& scratch, int64_t index, int channel, SumOrder order,
                          float (&sums)[pack]) {
  const float* const row = scratch.sums + index * scratch.needs.sum_width;
  if (order != SumOrder::by_eights) {
    const float* const in_panel = scratch.sums +
                                  Panels::row(scratch.rows, index, channel / Panels::width) +
                                  Panels::column(index, channel);
    const float* const first = order == SumOrder::natural ? row + channel : in_panel;
    cuda::unpack(*reinterpret_cast<const cuda::Pack<float, pack>*>(first), sums);
    return;
  }
#pragma unroll
  for (int i = 0; i < pack; ++i) sums[i] = row[channel / 32 * 32 + 4 * i + channel / pack % 4];
}

// A job is a row of one head for each team. The last rows go first: they are still in the L2.
__global__ void __launch_bounds__(threads) round_sums(const __grid_constant__ Params params) {
  const attention::Problem& forward = params.problem.forward;
  const Scratch& scratch = params.scratch;
  const View& dq = params.problem.dq;
  auto* const data = static_cast<std::byte*>(dq.data);
  begin_kernel();

#pragma unroll 1
  for (int64_t index = scratch.head_rows * forward.heads - 1 - (blockIdx.x * teams + own_team());
       index >= 0; index -= gridDim.x * teams) {
    const int64_t row = index % scratch.head_rows;
    const int64_t first =
        dq.index(row / forward.queries.rows, row % forward.queries.rows, index / scratch.head_rows);
#pragma unroll 1
    for (int channel = member() * pack; channel < forward.head_dim; channel += team * pack) {
      float sums[pack];
      read_sums(scratch, index, channel, params.order, sums);
#pragma unroll
      for (float& sum : sums) sum *= forward.scale;
      if (params.in_packs) {
        cuda::write_floats<pack>(forward.dtype, data, first + channel, sums);
        continue;
      }
      const int64_t stride = cuda::unhoisted(dq.channel_stride);
#pragma unroll
      for (int i = 0; i < pack; ++i) {
        if (channel + i >= forward.head_dim) break;
        cuda::write_floats<1>(forward.dtype, data, first + (channel + i) * stride, sums + i);
      }
    }
  }
}

// This thread's share of one element of d_sinks. The terms of a row of no sequence add nothing.
__device__ float share_of_sink(const Params& params, int batch, int head) {
  const attention::Problem& forward = params.problem.forward;
  const ScoreGradient& d_sinks = params.problem.d_sinks;
  const Scratch& scratch = params.scratch;
  if (forward.batch == 0 || forward.heads == 0) return 0;

  const bool is_shared = d_sinks.batch == 1;
  const Rows rows = is_shared ? Rows{} : forward.queries.of(batch);
  const int64_t count = is_shared ? scratch.head_rows : rows.count;
  const int64_t terms = count * (d_sinks.heads == 1 ? forward.heads : 1);
  const float sink = forward.sink(batch, head);
  float sum = 0;
#pragma unroll 1
  for (int64_t done = 0, from = head; done < terms; done += count, ++from) {
    const RowTerms* const first = scratch.terms + scratch.index(batch, rows.first, from);
#pragma unroll 4
    for (int64_t row = threadIdx.x; row < count; row += sink_threads)
      sum += first[row].d_sink(sink);
  }
  return sum;
}

// A job is an element of d_sinks, which is summed in a fixed order.
__global__ void __launch_bounds__(sink_threads) sum_sinks(const __grid_constant__ Params params) {
  __shared__ float warp_sums[sink_threads / cuda::warp_size];
  const ScoreGradient& d_sinks = params.problem.d_sinks;
  const unsigned lane = threadIdx.x % cuda::warp_size;
  begin_kernel();

#pragma unroll 1
  for (int64_t job = blockIdx.x; job < d_sinks.elements(); job += gridDim.x) {
    const auto batch = static_cast<int>(job / d_sinks.heads);
    const auto head = static_cast<int>(job % d_sinks.heads);
    const float sum = cuda::lane_sum<cuda::warp_size>(share_of_sink(params, batch, head));
    if (lane == 0) warp_sums[threadIdx.x / cuda::warp_size] = sum;
    __syncthreads();
    const float total = cuda::lane_sum<cuda::warp_size>(warp_sums[lane]);
    if (threadIdx.x == 0) *d_sinks.at(batch, head) = total;
    __syncthreads();
  }
}

bool is_in_packs(const View& view, DType dtype, int channels) {
  return channels % pack == 0 && is_in_words(view, size_of(dtype), channels, cuda::widest_access);
}

cuda::Grid grid_for(int64_t jobs, unsigned block_threads = threads) {
  return {.blocks = static_cast<unsigned>(std::clamp<int64_t>(jobs, 1, max_blocks)),
          .threads = block_threads,
          .starts_early = true};
}

}  // namespace

void load_passes() {
  cuda::load_kernel(start_rows);
  cuda::load_kernel(clear_bias);
  cuda::load_kernel(round_sums);
  cuda::load_kernel(sum_sinks);
}

void start_pass(const Problem& problem, const Scratch& scratch, const Launch& launch) {
  const attention::Problem& forward = problem.forward;
  if (const ScoreGradient& bias = problem.d_bias) {
    const int64_t jobs = ceil_div(bias.elements() / bias.keys, threads / cuda::warp_size);
    cuda::launch_kernel(clear_bias, grid_for(jobs), launch, bias);
  }
  // Finding a tile costs as much as reading one head of it, so large problems do that less often.
  const int64_t slots = Slots<tile_rows>(forward).count();
  const int job_heads = slots * forward.heads >= 16 * launch.device().multiprocessors ? 4 : 1;
  const Params params{.problem = problem,
                      .scratch = scratch,
                      .in_packs = is_in_packs(forward.out, forward.out_dtype, forward.value_dim) &&
                                  is_in_packs(problem.d_out, forward.out_dtype, forward.value_dim),
                      .job_heads = job_heads,
                      .fault = cuda::fault_flag_of(launch)};
  cuda::launch_kernel(start_rows, grid_for(slots * ceil_div(forward.heads, job_heads)), launch,
                      params);
}

void finish_pass(const Problem& problem, const Scratch& scratch, const Launch& launch,
                 SumOrder order) {
  const attention::Problem& forward = problem.forward;
  const Params params{.problem = problem,
                      .scratch = scratch,
                      .in_packs = is_in_packs(problem.dq, forward.dtype, forward.head_dim),
                      .order = order};
  if (scratch.needs.sum_width != 0 && !scratch.needs.rounds_sums) {
    cuda::launch_kernel(round_sums, grid_for(ceil_div(scratch.head_rows * forward.heads, teams)),
                        launch, params);
  }
  if (problem.d_sinks) {
    cuda::launch_kernel(sum_sinks, grid_for(problem.d_sinks.elements(), sink_threads), launch,
                        params);
  }
}

}  // namespace treadle::attention::backward
