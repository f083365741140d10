// The gradients of a merge on the GPU. Some neighbouring lanes share each row.
#include <algorithm>
#include <bit>

#include "cuda/convert.cuh"
#include "cuda/instructions.cuh"
#include "cuda/lane_sum.cuh"
#include "merge/backward/kernels.h"
#include "merge/cuda/packs.h"

namespace treadle::merge::backward {
namespace {

constexpr int threads = 128;
constexpr int packs_per_lane = 2;    // which halves the work that each lane repeats for its row
constexpr int parts_per_launch = 6;  // the gradients' views that fit beside all the parts'

struct Params {
  Gradients<parts_per_launch> problem;
  Index origin;
  int lane_bits;  // a row has 2^lane_bits lanes
  cuda::Walk<axis_count> rows;
};
static_assert(sizeof(Params) <= 4096, "the limit on a kernel's parameters");

template <int width>
__global__ void __launch_bounds__(threads) spread_kernel(const __grid_constant__ Params params) {
  cuda::allow_next_kernel();
  const merge::Problem& forward = params.problem.forward;
  const uint32_t lanes = 1U << params.lane_bits;
  const uint32_t member = threadIdx.x & (lanes - 1);
  const uint32_t number =
      blockIdx.x * (threads >> params.lane_bits) + (threadIdx.x >> params.lane_bits);

  // Lanes beyond the last row take part in the sums, and read only its lses.
  const bool exists = number < params.rows.packs();
  Index row = params.rows.locate<1>(min(number, params.rows.packs() - 1), 0)[0];
#pragma unroll
  for (int axis = 0; axis < axis_count; ++axis) row[axis] += params.origin[axis];
  const int64_t channels = exists ? forward.shape[channel_axis] : 0;
  const auto for_each_pack = [&](const auto& body) {
#pragma unroll 1
    for (int64_t at = member * width; at < channels; at += lanes * width) body(at);
  };
  const auto offset = [&](const Part& part, int64_t channel) {
    return channel * (width > 1 ? 1 : part.out.stride[channel_axis]);
  };
  cuda::wait_for_previous_kernel();

  // The loads below follow one another, so they should find their data in the L2.
  if constexpr (width > 1) {
    for (int at = -1; at < forward.count; ++at) {
      const Part& part = at < 0 ? forward.result : forward.parts[at];
      const std::byte* start = part.out_at(row);
      for_each_pack(
          [&](int64_t channel) { cuda::prefetch_line(start + channel * size_of(part.dtype)); });
    }
  }

  const Part& d_result = forward.result;
  const std::byte* d_out = d_result.out_at(row);
  const auto spread = [&](const Part& part, const Part* d_part, bool has_keys, float weight) {
    const std::byte* out = part.out_at(row);
    std::byte* gradient = d_part != nullptr ? d_part->out_at(row) : nullptr;
    float product = 0;
    for_each_pack([&](int64_t channel) {
      float arriving[width]{};
      if (has_keys) {
        float values[width];
        cuda::read_floats<width>(d_result.dtype, d_out, offset(d_result, channel), arriving);
        cuda::read_floats<width>(part.dtype, out, offset(part, channel), values);
#pragma unroll
        for (int at = 0; at < width; ++at) {
          product = fmaf(arriving[at], values[at], product);
          arriving[at] *= weight;
        }
      }
      if (d_part != nullptr) {
        cuda::write_floats<width>(part.dtype, gradient, offset(*d_part, channel), arriving);
      }
    });
    return cuda::lane_sum(product, lanes);
  };
  params.problem.differentiate(row, exists && member == 0, spread);
}

template <int width>
void run(const Problem& problem, const Launch& launch) {
  const auto wanted = ceil_div(problem.forward.shape[channel_axis], width * packs_per_lane);
  const auto lanes = static_cast<uint32_t>(std::min<int64_t>(wanted, cuda::warp_size));
  Params params{.problem = {.forward = problem.forward},
                .lane_bits = static_cast<int>(std::bit_width(lanes - 1))};
  Loops<axis_count> rows = problem.forward.indices();
  rows.loop[channel_axis].size = 1;

  auto& some = params.problem;
  for (; some.first < problem.end; some.first = some.end) {
    some.end = std::min(some.first + parts_per_launch, problem.end);
    std::copy_n(&problem.d_parts[some.first], some.end - some.first, some.d_parts.begin());
    cuda::for_each_slice(cuda::Slice<axis_count>{rows}, [&](const auto& slice) {
      params.origin = slice.origin;
      params.rows = {slice.loops, 1};
      const cuda::Grid grid{.blocks = ceil_div(params.rows.packs(), threads >> params.lane_bits),
                            .threads = threads,
                            .starts_early = true};
      cuda::launch_kernel(spread_kernel<width>, grid, launch, params);
    });
  }
}

const char* refuse_dense(const Problem& problem, const Device& /*device*/) {
  return refuse_packs(problem.forward, std::span(problem.d_parts).first(problem.end));
}

template <int width>
void prepare() {
  cuda::load_kernel(spread_kernel<width>);
}

}  // namespace

const Kernel<Problem> cuda_dense{.name = "cuda_dense",
                                 .target = Target::cuda,
                                 .refuse = refuse_dense,
                                 .prepare = prepare<dense_width>,
                                 .run = run<dense_width>};

const Kernel<Problem> cuda_strided{
    .name = "cuda_strided", .target = Target::cuda, .prepare = prepare<1>, .run = run<1>};

}  // namespace treadle::merge::backward
