// The Hadamard transform of 16-bit values on Hopper, whose memory is fast enough that shuffles and
// instruction issue would limit it. The tensor cores do four of the first five stages, straight
// from the loaded words. Their products are exact and their sums are float32.
#include "hadamard/cuda/transform.cuh"
#include "hadamard/kernels.h"

namespace treadle::hadamard {
namespace {

using T = Tile<8>;

// Four lanes' packs, which the matrix product mixes.
constexpr int smallest_block = 4 * T::width;

// sums[16 x 8] = a[16 x 16] b[16 x 8], in mma.sync's fragments.
template <class Element>
__device__ __forceinline__ void multiply(float* sums, const uint32_t (&a)[4], uint32_t b_upper,
                                         uint32_t b_lower) {
#define TREADLE_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                     \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};" \
      : "=f"(sums[0]), "=f"(sums[1]), "=f"(sums[2]), "=f"(sums[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower), "f"(0.0F))
  if constexpr (std::is_same_v<Element, cuda::Float16>) {
    TREADLE_MMA("f16");
  } else {
    TREADLE_MMA("bf16");
  }
#undef TREADLE_MMA
}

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
  Values<T> values;
#pragma unroll
  for (int pack = 0; pack < T::packs_per_thread; ++pack) {
    multiply<Element>(&values[pack * T::width], packs[pack].words, h8, h8);
    multiply<Element>(&values[pack * T::width + 4], packs[pack].words, h8, minus_h8);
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
