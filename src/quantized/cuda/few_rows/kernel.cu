// Products of a few rows with GGUF weights, which are decoded in registers.
#include "cuda/launch.cuh"
#include "quantized/cuda/few_rows/bulk_ring.cuh"
#include "quantized/cuda/few_rows/chunk_ring.cuh"
#include "quantized/cuda/few_rows/inputs.cuh"
#include "quantized/cuda/few_rows/totals.cuh"
#include "quantized/kernels.h"

namespace treadle::quantized {
namespace spans {
namespace {

template <int zero>
__device__ __forceinline__ uint32_t centred(uint32_t codes) {
  if constexpr (zero != 0) asm("sub.f16x2 %0, %0, %1;" : "+r"(codes) : "r"(zero * 0x00010001));
  return codes;
}

// One span of a tile times that of x, by the formula of spans.h. `sums` start at 0.
template <class Reader, int groups>
__device__ __forceinline__ void multiply(float (&sums)[groups][4], const Reader (&lines)[2],
                                         const Inputs<Reader, groups>& x) {
#pragma unroll
  for (int first = 0; first < span_steps; first += Reader::scale_steps) {
    float unscaled[groups][4] = {};
#pragma unroll
    for (int step = first; step < first + Reader::scale_steps; ++step) {
      const Codes upper = lines[0].codes(step);
      const Codes lower = lines[1].codes(step);
      const uint32_t codes[] = {centred<Reader::zero>(upper.even),
                                centred<Reader::zero>(lower.even), centred<Reader::zero>(upper.odd),
                                centred<Reader::zero>(lower.odd)};
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        cuda::multiply_add<cuda::Float16>(unscaled[group], codes, x.steps[group][step]);
      }
    }
    const float scales[] = {lines[0].scale(first), lines[1].scale(first)};
#pragma unroll
    for (int i = 0; i < 4 * groups; ++i) {
      sums[i / 4][i % 4] += scales[i / 2 % 2] * unscaled[i / 4][i % 4];
    }
  }

#pragma unroll
  for (int group = 0; group < groups; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[group][i] *= lines[i / 2].factor() * codes_in_one;
    if constexpr (Reader::has_offsets) {
      const uint32_t upper = lines[0].offsets();
      const uint32_t lower = lines[1].offsets();
      const uint32_t offsets[] = {upper, lower, upper, lower};
      float excess[4] = {};
      cuda::multiply_add<cuda::Float16>(excess, offsets, x.run_means[group]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[group][i] -= lines[i / 2].offset_factor() * run_depth * excess[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[group][i] *= x.unscale(group, i % 2);
  }
}

constexpr int most_threads = most_warps * cuda::warp_size;

template <class Reader, int groups, class Ring>
__device__ __forceinline__ void run_block(const Plan& plan) {
  extern __shared__ __align__(16) uint8_t memory[];
  cuda::allow_next_kernel();

  // Blocks that have the same weights are neighbours, and share them in the L2.
  uint32_t block = blockIdx.x;
  const int first_row = static_cast<int>(plan.by_row_blocks.divide(block)) * plan.block_rows;
  const int first_tile = static_cast<int>(block) * plan.block_tiles;
  const int tiles = cuda::uniform(min(plan.block_tiles, plan.tiles - first_tile));
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / cuda::warp_size));
  const int place = cuda::lane_in_quad();
  const uint32_t first_stage = cuda::shared_address(memory) + plan.ring_offset + chunk_bytes;
  Totals<groups> totals(plan, cuda::shared_address(memory), warp);
  Ring ring(plan, Walk(plan, first_tile, tiles, first_stage), warp);
  cuda::wait_for_previous_kernel();

#pragma unroll 1
  for (int pass = 0; pass < plan.passes; ++pass) {
    const RawInputs<groups> raw(plan.product, first_row, (pass * plan.warps + warp) * span_depth);
    if (pass == 0) {
#pragma unroll 1
      for (int stage = 0; stage < plan.stages - 1; ++stage) ring.start_tile();
    }
    const Inputs<Reader, groups> x(raw, plan.product.a.dtype);
    const int line = static_cast<int>(cuda::unhoisted_lane() / cuda::quad_size);
    const uint32_t own = kept(plan.span_offset(warp, line, pass));
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const uint32_t span = own + ring.enter();
      const Reader lines[] = {{shared_at<uint8_t>(span), place},
                              {shared_at<uint8_t>(span + half_lines * plan.pitch), place}};
      float sums[groups][4] = {};
      multiply(sums, lines, x);
      ring.catch_up();
      totals.gather((tile == 0 ? tiles : tile) - 1);
      totals.put(sums);
      ring.leave();
    }
  }
  __syncthreads();
  totals.gather(tiles - 1);
  __syncthreads();
  totals.write(first_row, first_tile);
}

template <class Reader, int groups, class Ring>
__global__ void __launch_bounds__(most_threads, 1)
    few_rows_kernel(const __grid_constant__ Plan plan) {
  if constexpr (cuda::compiled_version >= Ring::least_version) {
    run_block<Reader, groups, Ring>(plan);
  }
}

template <class Reader>
auto kernel_for(int groups, bool has_bulk_copies) {
  using Chunks = ChunkRing<Reader::bytes>;
  if (groups == 1) {
    return has_bulk_copies ? few_rows_kernel<Reader, 1, BulkRing>
                           : few_rows_kernel<Reader, 1, Chunks>;
  }
  return has_bulk_copies ? few_rows_kernel<Reader, 2, BulkRing>
                         : few_rows_kernel<Reader, 2, Chunks>;
}

void prepare() {
  const int most_shared_bytes = cuda::shared_bytes_per_sm() - cuda::reserved_shared_bytes;
  for_each_reader([&]<class Reader>() {
    for (const int groups : {1, 2}) {
      cuda::load_kernel(kernel_for<Reader>(groups, false), most_shared_bytes);
      cuda::load_kernel(kernel_for<Reader>(groups, true), most_shared_bytes);
    }
  });
}

void run(const Problem& problem, const Launch& launch) {
  const Plan plan(problem, launch.device());
  const cuda::Grid grid{.blocks = static_cast<unsigned>(plan.blocks()),
                        .threads = static_cast<unsigned>(plan.warps * cuda::warp_size),
                        .shared_bytes = static_cast<unsigned>(plan.shared_bytes()),
                        .starts_early = true};
  for_each_reader([&]<class Reader>() {
    if (Reader::Block::type != problem.weight.type) return;
    cuda::launch_kernel(kernel_for<Reader>(plan.groups, plan.has_bulk_copies), grid, launch, plan);
  });
}

}  // namespace
}  // namespace spans

constinit const Kernel<Problem> sm80_gguf_few_rows{.name = "sm80_gguf_few_rows",
                                                   .target = Target::cuda,
                                                   .refuse = spans::refuse,
                                                   .prepare = spans::prepare,
                                                   .run = spans::run};

}  // namespace treadle::quantized
