// What every GPU kernel of the Hadamard transform is told, and how a problem becomes launches.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "hadamard/cuda/plan.h"
#include "hadamard/problem.h"

namespace treadle::hadamard {

struct PartParams {
  std::byte* out;
  const std::byte* x;
  float* scales;
  Factors pre;
  Factors post;
  Offsets<operand_count> column_stride;
  cuda::Walk<operand_count> walk;
};

// A tile is what a thread block transforms at once. The first part's are numbered first.
struct Params {
  int block;
  DType dtype;
  DType out_dtype;
  Scaling scaling;
  uint32_t first_part_tiles;
  uint32_t tiles;
  PartParams parts[2];

  __device__ __forceinline__ const PartParams& part_of(uint32_t tile) const {
    return parts[tile >= first_part_tiles ? 1 : 0];
  }

  __device__ __forceinline__ uint32_t place_in_part(uint32_t tile) const {
    return tile - (tile >= first_part_tiles ? first_part_tiles : 0);
  }
};

// One block of a tile, for kernels whose walk steps over whole blocks.
class BlockView {
 public:
  __device__ __forceinline__ BlockView(const Params& params, uint32_t tile, int blocks_per_tile,
                                       int place_in_tile)
      : part(params.part_of(tile)),
        size_(params.block),
        number_(params.place_in_part(tile) * blocks_per_tile + place_in_tile),
        offsets_(part.walk.locate<1>(number_, 0)[0]) {}

  // A part's last tile may lack some.
  __device__ __forceinline__ bool exists() const { return number_ < part.walk.packs(); }

  __device__ __forceinline__ int64_t offset(Operand operand) const { return offsets_[operand]; }
  __device__ __forceinline__ float& scale() const {
    return part.scales[offsets_[scales_operand] / size_];
  }

  // Its first element's place in `pre` and `post`.
  __device__ __forceinline__ uint32_t first_column() const {
    return part.walk.place_in_row(number_) * size_;
  }

  const PartParams& part;

 private:
  int size_;
  uint32_t number_;
  Offsets<operand_count> offsets_;
};

// Calls `visit(weight)` with a function of (to, from) that has no branches, so that its loads can
// be in flight together.
template <class Visitor>
__device__ __forceinline__ void with_weights(const Base& base, const Visitor& visit) {
  const auto stored = [&](const auto* data) {
    visit([&](int to, int from) { return static_cast<float>(data[base.offset(to, from)]); });
  };
  if (!base.is_callers) {
    visit([&](int to, int from) { return base.sign(to, from); });
  } else if (base.dtype == DType::float16) {
    stored(reinterpret_cast<const cuda::Float16*>(base.data));
  } else if (base.dtype == DType::bfloat16) {
    stored(reinterpret_cast<const cuda::BFloat16*>(base.data));
  } else {
    stored(reinterpret_cast<const float*>(base.data));
  }
}

using Slice = cuda::Slice<operand_count>;

inline PartParams params_of(const Problem& problem, const Part& part, const Slice& slice,
                            int width) {
  const auto shifted = [&](Factors factors) {
    if (factors.present)
      factors.data += slice.first_column * factors.stride * size_of(factors.dtype);
    return factors;
  };
  return {.out = part.out + slice.origin[out_operand] * size_of(problem.out_dtype),
          .x = part.x + slice.origin[x_operand] * size_of(problem.dtype),
          .scales = part.scales + slice.origin[scales_operand] / problem.block,
          .pre = shifted(part.pre),
          .post = shifted(part.post),
          .column_stride = slice.loops.loop[0].stride,
          .walk = {slice.loops, width}};
}

// Calls `launch(params)` for each two slices, whose walks step over `width` elements. All but the
// largest parts are one slice, so a pair is one launch.
template <class Launcher>
void launch_slices(const Problem& problem, int width, int steps_per_tile, const Launcher& launch) {
  Params params{.block = problem.block,
                .dtype = problem.dtype,
                .out_dtype = problem.out_dtype,
                .scaling = problem.scaling};
  const auto flush = [&] {
    launch(params);
    params.tiles = 0;
  };
  for (const Part& part : problem.parts) {
    const auto add = [&](const Slice& slice) {
      const bool is_second = params.tiles > 0;
      PartParams& added = params.parts[is_second ? 1 : 0];
      added = params_of(problem, part, slice, width);
      params.tiles += ceil_div(added.walk.packs(), steps_per_tile);
      if (is_second) return flush();
      params.first_part_tiles = params.tiles;
    };
    cuda::for_each_slice(Slice{part.loops}, add,
                         cuda::most_walk_elements / problem.block * problem.block);
  }
  if (params.tiles > 0) flush();
}

// For kernels whose tiles take all the shared memory that a problem needs.
template <class... Arguments>
void load_with_all_shared_memory(void (*kernel)(Arguments...)) {
  cuda::load_kernel(kernel, cuda::shared_bytes_per_sm() - cuda::reserved_shared_bytes);
}

inline const char* refuse_dense(const Problem& problem) {
  for (const auto& [out, x, scales, pre, post, loops] : problem.parts) {
    if (loops.elements() == 0) continue;
    if (loops.column_stride(out_operand) != 1 || loops.column_stride(x_operand) != 1 ||
        pre.stride != 1 || post.stride != 1) {
      return "needs dense rows";
    }
    if (!cuda::has_aligned_rows(loops, out_operand, out, problem.out_dtype) ||
        !cuda::has_aligned_rows(loops, x_operand, x, problem.dtype) ||
        !cuda::is_aligned(pre.data) || !cuda::is_aligned(post.data) ||
        loops.columns() * size_of(problem.dtype) % cuda::widest_access != 0) {
      return "needs rows that start and end on multiples of 16 bytes";
    }
  }
  return nullptr;
}

}  // namespace treadle::hadamard
