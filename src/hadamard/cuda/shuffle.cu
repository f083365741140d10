// The Hadamard transform of small blocks on any GPU, with every stage in float32 registers.
#include "hadamard/cuda/transform.cuh"
#include "hadamard/kernels.h"

namespace treadle::hadamard {
namespace {

template <class Element>
using TileOf = Tile<cuda::widest_pack<Element>>;

template <class Factor, class Element, class T>
__device__ __forceinline__ void multiply_by(Values<T>& values, const Factors& factors,
                                            const Share<Element, T>& share) {
#pragma unroll
  for (int pack = 0; pack < T::packs_per_thread; ++pack) {
    const int64_t offset = share.place_in_row(pack) * T::width;
    const auto loaded = cuda::Pack<Factor, T::width>::load(factors.data, offset);
#pragma unroll
    for (int at = 0; at < T::width; ++at) values[pack * T::width + at] *= loaded[at];
  }
}

template <class Element, class T>
__device__ __forceinline__ void multiply(Values<T>& values, const Factors& factors,
                                         const Share<Element, T>& share) {
  if (!factors.present) return;
  if (factors.dtype == DType::float16) {
    multiply_by<cuda::Float16>(values, factors, share);
  } else if (factors.dtype == DType::bfloat16) {
    multiply_by<cuda::BFloat16>(values, factors, share);
  } else {
    multiply_by<float>(values, factors, share);
  }
}

template <class Element, bool quantizes>
__global__ void __launch_bounds__(TileOf<Element>::threads)
    shuffle_kernel(const __grid_constant__ Params params) {
  using T = TileOf<Element>;
  cuda::allow_next_kernel();
  const Share<Element, T> share(params);
  cuda::wait_for_previous_kernel();
  const auto packs = share.load();

  Values<T> values;
#pragma unroll
  for (int at = 0; at < T::values; ++at) {
    values[at] = packs[at / T::width][at % T::width] * params.scaling.before;
  }
  multiply(values, share.part().pre, share);
  transform<T>(values, params.block);
  if constexpr (quantizes) {
    share.quantize(values, params);
  } else {
    multiply(values, share.part().post, share);
    share.store(values, params.scaling.after);
  }
}

void run(const Problem& problem, const Launch& launch) {
  cuda::with_element(problem.dtype, [&]<class Element>() {
    const auto kernel =
        problem.is_quantized() ? shuffle_kernel<Element, true> : shuffle_kernel<Element, false>;
    launch_tiles<TileOf<Element>>(kernel, problem, launch);
  });
}

void prepare() {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    cuda::with_element(dtype, [&]<class Element>() {
      cuda::load_kernel(shuffle_kernel<Element, false>);
      cuda::load_kernel(shuffle_kernel<Element, true>);
    });
  }
}

}  // namespace

const Kernel<Problem> cuda_dense{.name = "cuda_dense",
                                 .target = Target::cuda,
                                 .refuse = refuse_in_registers,
                                 .prepare = prepare,
                                 .run = run};

}  // namespace treadle::hadamard
