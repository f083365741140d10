// The Hadamard transform of 16-bit values on Hopper, whose memory is fast enough that shuffles and
// instruction issue would limit it. The tensor cores do four of the first five stages, straight
// from the loaded words. Their products are exact and their sums are float32.
#include "cuda/instructions.cuh"
#include "hadamard/cuda/transform.cuh"
#include "hadamard/kernels.h"

namespace treadle::hadamard {
namespace {

using T = Tile<8>;

// Four lanes' packs, which the matrix product mixes.
constexpr int smallest_block = 4 * T::width;

// This lane's fragment of factor * H_8: rows 2 * (lane % 4) and the next, of column lane / 4.
template <class Element>
__device__ __forceinline__ uint32_t h8_fragment(float factor) {
  const unsigned lane = threadIdx.x % cuda::warp_size;
  const auto entry = [&](unsigned row) {
    return __popc(row & lane / 4) % 2 == 0 ? factor : -factor;
  };
  return cuda::pack_pair<Element>(entry(lane % 4 * 2), entry(lane % 4 * 2 + 1));
}

// Holds the kernel to 64 registers, so that a multiprocessor can have 64 KB of loads in flight.
// Quantizing needs 80.
template <bool quantizes>
constexpr int resident_blocks = quantizes ? 6 : 8;

template <class Element, bool quantizes>
__global__ void __launch_bounds__(T::threads, resident_blocks<quantizes>)
    mma_kernel(const __grid_constant__ Params params) {
  cuda::allow_next_kernel();
  const Share<Element, T> share(params);
  const uint32_t h8 = h8_fragment<Element>(params.scaling.before);
  const uint32_t minus_h8 = h8_fragment<Element>(-params.scaling.before);
  cuda::wait_for_previous_kernel();
  const auto packs = share.load();

  // Taken as a fragment of `a`, a pack has bits 0, 3, 4 and 2 of its elements' indices along a row.
  // Multiplying by H_16 = [H_8, H_8; H_8, -H_8] does those stages and leaves each sum in its place.
  const uint32_t left_half[] = {h8, h8};
  const uint32_t right_half[] = {h8, minus_h8};
  Values<T> values{};
#pragma unroll
  for (int pack = 0; pack < T::packs_per_thread; ++pack) {
    cuda::multiply_add<Element>(&values[pack * T::width], packs[pack].words, left_half);
    cuda::multiply_add<Element>(&values[pack * T::width + 4], packs[pack].words, right_half);
  }
  butterflies<2>(values);
  transform<T, smallest_block>(values, params.block);
  if constexpr (quantizes) {
    share.quantize(values, params);
  } else {
    share.store(values, params.scaling.after);
  }
}

auto kernel_for(DType dtype, bool quantizes) {
  if (dtype == DType::float16) {
    return quantizes ? mma_kernel<cuda::Float16, true> : mma_kernel<cuda::Float16, false>;
  }
  return quantizes ? mma_kernel<cuda::BFloat16, true> : mma_kernel<cuda::BFloat16, false>;
}

const char* refuse(const Problem& problem, const Device& device) {
  if (problem.dtype == DType::float32) return "needs float16 or bfloat16";
  if (problem.block < smallest_block) return "needs a block of 32 or more";
  for (const Part& part : problem.parts) {
    if (part.pre.present || part.post.present) return "takes neither pre nor post";
  }
  return refuse_in_registers(problem, device);
}

void prepare() {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (const bool quantizes : {false, true}) cuda::load_kernel(kernel_for(dtype, quantizes));
  }
}

void run(const Problem& problem, const Launch& launch) {
  launch_tiles<T>(kernel_for(problem.dtype, problem.is_quantized()), problem, launch);
}

}  // namespace

const Kernel<Problem> sm90_mma{
    .name = "sm90_mma", .target = Target::sm90, .refuse = refuse, .prepare = prepare, .run = run};

}  // namespace treadle::hadamard
