// What the GPU kernels that work in registers share. One kernel serves every power of two that a
// warp holds, by leaving the chain of stages early.
#pragma once

#include <array>

#include "core/butterfly.h"
#include "hadamard/cuda/codes.cuh"
#include "hadamard/cuda/params.cuh"
#include "hadamard/cuda/tile.h"

namespace treadle::hadamard {

template <class T>
using Values = std::array<float, T::values>;

// Butterflies between threads: the lower one keeps the sums, and the upper one the differences.
template <class T, int distance>
__device__ __forceinline__ void exchange(Values<T>& values) {
  const float sign = (threadIdx.x & distance) == 0 ? 1.0F : -1.0F;
#pragma unroll
  for (int at = 0; at < T::values; ++at) {
    values[at] = fmaf(sign, values[at], __shfl_xor_sync(cuda::all_lanes, values[at], distance));
  }
}

// The stages from `distance` up to half the block.
template <class T, int distance = 1>
__device__ __forceinline__ void transform(Values<T>& values, int block) {
  if constexpr (distance < max_warp_block) {
    if (distance >= block) return;
    if constexpr (T::thread_distance(distance) == 0) {
      butterflies<T::value_distance(distance)>(values);
    } else {
      exchange<T, T::thread_distance(distance)>(values);
    }
    transform<T, 2 * distance>(values, block);
  }
}

// Turns each pack's largest magnitude into its block's, along the same chain of stages.
template <class T, int distance = T::width>
__device__ __forceinline__ void spread_largest(std::array<uint32_t, T::packs_per_thread>& largest,
                                               int block) {
  if constexpr (distance < max_warp_block) {
    if (distance >= block) return;
    const auto own = largest;
#pragma unroll
    for (int pack = 0; pack < T::packs_per_thread; ++pack) {
      if constexpr (constexpr int lanes = T::thread_distance(distance); lanes == 0) {
        largest[pack] = max(own[pack], own[pack ^ T::value_distance(distance) / T::width]);
      } else {
        largest[pack] = max(own[pack], __shfl_xor_sync(cuda::all_lanes, own[pack], lanes));
      }
    }
    spread_largest<T, 2 * distance>(largest, block);
  }
}

// The packs that one thread transforms. A block of the transform exists either whole or not at all.
template <class Element, class T>
class Share {
 public:
  using Pack = cuda::Pack<Element, T::width>;
  using Packs = std::array<Pack, T::packs_per_thread>;

  __device__ __forceinline__ explicit Share(const Params& params)
      : part_(params.part_of(blockIdx.x)),
        first_(params.place_in_part(blockIdx.x) * T::packs + T::first_pack(threadIdx.x)),
        offsets_(part_.walk.locate<T::packs_per_thread>(first_, T::team)) {}

  __device__ __forceinline__ const PartParams& part() const { return part_; }

  // A pack that does not exist counts as the last one.
  __device__ __forceinline__ uint32_t place_in_row(int pack) const {
    return part_.walk.place_in_row(min(first_ + pack * T::team, part_.walk.packs() - 1));
  }

  // Starts every load before any is used.
  __device__ __forceinline__ Packs load() const {
    Packs packs{};
#pragma unroll
    for (int pack = 0; pack < T::packs_per_thread; ++pack) {
      if (exists(pack)) packs[pack] = Pack::load(part_.x, offsets_[pack][x_operand]);
    }
    return packs;
  }

  __device__ __forceinline__ void store(Values<T> values, float factor) const {
#pragma unroll
    for (int at = 0; at < T::values; ++at) values[at] *= factor;
#pragma unroll
    for (int pack = 0; pack < T::packs_per_thread; ++pack) {
      if (exists(pack))
        Pack::store(part_.out, offsets_[pack][out_operand], &values[pack * T::width]);
    }
  }

  __device__ __forceinline__ void quantize(const Values<T>& values, const Params& params) const {
    std::array<uint32_t, T::packs_per_thread> largest;
#pragma unroll
    for (int pack = 0; pack < T::packs_per_thread; ++pack) {
      largest[pack] = largest_bits<T::width>(&values[pack * T::width]);
    }
    spread_largest<T>(largest, params.block);

    const int block_bits = __ffs(params.block) - 1;
    with_codes(params.out_dtype, [&]<DType codes>() {
#pragma unroll
      for (int pack = 0; pack < T::packs_per_thread; ++pack) {
        if (!exists(pack)) return;
        const Quantizer quantizer(codes, __uint_as_float(largest[pack]), params.scaling.after);
        store_codes<codes, T::width>(part_.out + offsets_[pack][out_operand],
                                     &values[pack * T::width], quantizer.factor());
        if (((first_ + pack * T::team) * T::width & (params.block - 1)) == 0) {
          part_.scales[offsets_[pack][scales_operand] >> block_bits] = quantizer.scale();
        }
      }
    });
  }

 private:
  __device__ __forceinline__ bool exists(int pack) const {
    return first_ + pack * T::team < part_.walk.packs();
  }

  const PartParams& part_;
  uint32_t first_;
  std::array<Offsets<operand_count>, T::packs_per_thread> offsets_;
};

template <class T>
void launch_tiles(void (*kernel)(Params), const Problem& problem, const Launch& launch) {
  launch_slices(problem, T::width, T::packs, [&](const Params& params) {
    const cuda::Grid grid{.blocks = params.tiles, .threads = T::threads, .starts_early = true};
    cuda::launch_kernel(kernel, grid, launch, params);
  });
}

inline const char* refuse_in_registers(const Problem& problem, const Device& /*device*/) {
  if (!problem.base.is_trivial() || problem.block > max_warp_block) {
    return "needs a block that is a power of two up to 1024, and no base";
  }
  if (problem.is_quantized() && problem.block * size_of(problem.dtype) < cuda::widest_access) {
    return "quantizes only blocks of 16 bytes or more";
  }
  return refuse_dense(problem);
}

}  // namespace treadle::hadamard
