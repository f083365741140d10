// The Hadamard transform on any GPU, with every stage in float32 registers.
#include "hadamard/cuda/transform.cuh"
#include "hadamard/kernels.h"

namespace treadle::hadamard {
namespace {

enum class Access : uint8_t { dense, strided };

template <class Element, Access access>
using TileOf =
    std::conditional_t<access == Access::dense, DenseTile<cuda::widest_pack<Element>>, StridedTile>;

template <class Factor, class Element, class T>
__device__ __forceinline__ void multiply_by(Values<T>& values, const Factors& factors,
                                            const Share<Element, T>& share) {
#pragma unroll
  for (int pack = 0; pack < T::packs_per_thread; ++pack) {
    const int64_t offset = share.place_in_row(pack) * (T::width > 1 ? T::width : factors.stride);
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

template <class Element, class T>
__global__ void __launch_bounds__(T::threads)
    shuffle_kernel(const __grid_constant__ Params params) {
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
  multiply(values, share.part().post, share);
  share.store(values, params.scaling.after);
}

template <Access access>
void run(const Problem& problem, const Launch& launch) {
  cuda::with_element(problem.dtype, [&]<class Element>() {
    using T = TileOf<Element, access>;
    launch_slices<T>(shuffle_kernel<Element, T>, problem, launch);
  });
}

template <Access access>
void prepare() {
  cuda::load_kernel(shuffle_kernel<cuda::Float16, TileOf<cuda::Float16, access>>);
  cuda::load_kernel(shuffle_kernel<cuda::BFloat16, TileOf<cuda::BFloat16, access>>);
  cuda::load_kernel(shuffle_kernel<float, TileOf<float, access>>);
}

}  // namespace

const Kernel<Problem> cuda_dense{.name = "cuda_dense",
                                 .target = Target::cuda,
                                 .refuse = refuse_dense,
                                 .prepare = prepare<Access::dense>,
                                 .run = run<Access::dense>};

const Kernel<Problem> cuda_strided{.name = "cuda_strided",
                                   .target = Target::cuda,
                                   .prepare = prepare<Access::strided>,
                                   .run = run<Access::strided>};

}  // namespace treadle::hadamard
