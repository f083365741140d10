// What the GPU kernels of the Hadamard transform share. They work in registers, and one kernel
// serves every block size by leaving the chain of stages early.
#pragma once

#include <array>

#include "core/butterfly.h"
#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "hadamard/cuda/tile.h"

namespace treadle::hadamard {

template <class T>
using Values = std::array<float, T::values>;

struct PartParams {
  std::byte* out;
  const std::byte* x;
  Factors pre;
  Factors post;
  cuda::Walk<operand_count> walk;
};

struct Params {
  int block;
  Scaling scaling;
  uint32_t first_part_tiles;
  PartParams parts[2];
};

// Butterflies between threads: the lower one keeps the sums, and the upper one the differences.
template <class T, int distance>
__device__ __forceinline__ void exchange(Values<T>& values) {
  const float sign = (threadIdx.x & distance) == 0 ? 1.0F : -1.0F;
  if constexpr (distance < cuda::warp_size) {
#pragma unroll
    for (int at = 0; at < T::values; ++at) {
      values[at] = fmaf(sign, values[at], __shfl_xor_sync(cuda::all_lanes, values[at], distance));
    }
  } else {
    __shared__ float offered[T::values][T::threads];
#pragma unroll
    for (int at = 0; at < T::values; ++at) offered[at][threadIdx.x] = values[at];
    __syncthreads();
#pragma unroll
    for (int at = 0; at < T::values; ++at) {
      values[at] = fmaf(sign, values[at], offered[at][threadIdx.x ^ distance]);
    }
    __syncthreads();
  }
}

// The stages from `distance` up to half the block.
template <class T, int distance = 1>
__device__ __forceinline__ void transform(Values<T>& values, int block) {
  if constexpr (distance < max_block) {
    if (distance >= block) return;
    if constexpr (T::thread_distance(distance) == 0) {
      butterflies<T::value_distance(distance)>(values);
    } else {
      exchange<T, T::thread_distance(distance)>(values);
    }
    transform<T, 2 * distance>(values, block);
  }
}

// The packs that one thread transforms. A block of the transform exists either whole or not at all.
template <class Element, class T>
class Share {
 public:
  using Pack = cuda::Pack<Element, T::width>;
  using Packs = std::array<Pack, T::packs_per_thread>;

  __device__ __forceinline__ explicit Share(const Params& params)
      : Share(params, blockIdx.x >= params.first_part_tiles) {}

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

 private:
  __device__ __forceinline__ Share(const Params& params, bool is_second)
      : part_(params.parts[is_second ? 1 : 0]),
        first_((blockIdx.x - (is_second ? params.first_part_tiles : 0)) * T::packs +
               T::first_pack(threadIdx.x)),
        offsets_(part_.walk.locate<T::packs_per_thread>(first_, T::team)) {}

  __device__ __forceinline__ bool exists(int pack) const {
    return first_ + pack * T::team < part_.walk.packs();
  }

  const PartParams& part_;
  uint32_t first_;
  std::array<Offsets<operand_count>, T::packs_per_thread> offsets_;
};

using Slice = cuda::Slice<operand_count>;

inline PartParams params_of(const Part& part, const Slice& slice, DType dtype, int width) {
  const auto shifted = [&](Factors factors) {
    if (factors.present)
      factors.data += slice.first_column * factors.stride * size_of(factors.dtype);
    return factors;
  };
  return {.out = part.out + slice.origin[out_operand] * size_of(dtype),
          .x = part.x + slice.origin[x_operand] * size_of(dtype),
          .pre = shifted(part.pre),
          .post = shifted(part.post),
          .walk = {slice.loops, width}};
}

// A launch takes two slices. All but the largest parts are one slice, so a pair is one launch.
template <class T>
void launch_slices(void (*kernel)(Params), const Problem& problem, const Launch& launch) {
  Params params{.block = problem.block, .scaling = problem.scaling};
  const auto launch_tiles = [&](uint32_t second_part_tiles) {
    const cuda::Grid grid{.blocks = params.first_part_tiles + second_part_tiles,
                          .threads = T::threads,
                          .starts_early = true};
    cuda::launch_kernel(kernel, grid, launch, params);
    params.first_part_tiles = 0;
  };
  for (const Part& part : problem.parts) {
    cuda::for_each_slice(Slice{part.loops}, [&](const Slice& slice) {
      const bool is_second = params.first_part_tiles > 0;
      PartParams& added = params.parts[is_second ? 1 : 0];
      added = params_of(part, slice, problem.dtype, T::width);
      const uint32_t tiles = ceil_div(added.walk.packs(), T::packs);
      if (is_second) return launch_tiles(tiles);
      params.first_part_tiles = tiles;
    });
  }
  if (params.first_part_tiles > 0) launch_tiles(0);
}

inline const char* refuse_dense(const Problem& problem, const Device& /*device*/) {
  for (const auto& [out, x, pre, post, loops] : problem.parts) {
    if (loops.elements() == 0) continue;
    if (loops.column_stride(out_operand) != 1 || loops.column_stride(x_operand) != 1 ||
        pre.stride != 1 || post.stride != 1) {
      return "needs dense rows";
    }
    if (!cuda::has_aligned_rows(loops, out_operand, out, problem.dtype) ||
        !cuda::has_aligned_rows(loops, x_operand, x, problem.dtype) ||
        !cuda::is_aligned(pre.data) || !cuda::is_aligned(post.data) ||
        loops.columns() * size_of(problem.dtype) % cuda::widest_access != 0) {
      return "needs rows that start and end on multiples of 16 bytes";
    }
  }
  return nullptr;
}

}  // namespace treadle::hadamard
