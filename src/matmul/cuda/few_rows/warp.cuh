// A warp's product of 16 lines of weights with a few rows of a, straight from global memory.
//
// The weights take the tensor cores' long side. A sum does not mind the order of its terms, so each
// lane loads 16 bytes of a line, and the same places of a row, and uses them as they lie.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/fragment.cuh"
#include "cuda/instructions.cuh"
#include "cuda/pack.cuh"
#include "cuda/streaming.cuh"
#include "matmul/cuda/few_rows/plan.h"

namespace treadle::matmul::streaming {

inline constexpr int lane_depth = 8;
inline constexpr int quad_depth = lane_depth * cuda::quad_size;
inline constexpr int step_packs = step_depth / quad_depth;

// sums[16 x 8] += a[16 x 8] * b[8 x 8], of which only the upper 19 bits count.
__device__ __forceinline__ void multiply_add_tf32(float* sums, const float (&a)[4], float b0,
                                                  float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// What TF32 leaves of a float.
__device__ __forceinline__ float rest_of(float x) {
  return x - __uint_as_float(__float_as_uint(x) & 0xffffe000U);
}

// `Input` is a's type: the weights', or float. The warp's `tiles` share each load of it.
template <class Weight, class Input, int groups, int tiles>
class Warp {
 public:
  // Lines and rows that do not exist repeat the last that does.
  __device__ Warp(const Product& product, int64_t first_column) {
    const int own = cuda::fragment_row(0);
    const int own_depth = lane_depth * cuda::lane_in_quad();
#pragma unroll
    for (int eight = 0; eight < 2 * tiles; ++eight) {
      const Matrix& matrix = eight % 2 == 1 && product.is_gated ? product.up : product.b;
      const int place = own + 8 * (product.is_gated ? eight / 2 : eight);
      const int64_t column = min(first_column + place, product.columns - 1);
      lines_[eight] =
          reinterpret_cast<const Weight*>(matrix.data) + column * matrix.column_stride + own_depth;
    }
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const int row = min(group * group_rows + own, static_cast<int>(product.rows) - 1);
      rows_[group] =
          reinterpret_cast<const Input*>(product.a.data) + row * product.a.row_stride + own_depth;
    }
    depth_ = static_cast<int>(product.depth) - own_depth;
    rounds_ = product.rounds(product.a);
  }

  // Asks the L2 for the start of each line.
  __device__ __forceinline__ void prefetch() const {
    constexpr int prefetched_depth = 512;
    if (cuda::lane_in_quad() != 0 || depth_ == 0) return;
#pragma unroll
    for (const Weight* line : lines_) {
      cuda::prefetch_chunks(line, min(prefetched_depth, depth_) * int{sizeof(Weight)});
    }
  }

  __device__ __forceinline__ void step(int first) {
    uint4 weights[step_packs][2 * tiles];
#pragma unroll
    for (int eight = 0; eight < 2 * tiles; ++eight) {
#pragma unroll
      for (int pack = 0; pack < step_packs; ++pack) {
        const int place = first + pack * quad_depth;
        weights[pack][eight] = cuda::load_chunk_once(lines_[eight] + place, place >= depth_);
      }
    }
    __syncwarp();  // or ptxas puts some of those loads behind the first products

    // The tensor cores round towards zero, which would add up along a deep product.
    float sums[tiles * groups][2][4] = {};
#pragma unroll
    for (int pack = 0; pack < step_packs; ++pack) {
      const int place = first + pack * quad_depth;
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        Inputs inputs{};
        if (place < depth_) inputs = *reinterpret_cast<const Inputs*>(rows_[group] + place);
#pragma unroll
        for (int tile = 0; tile < tiles; ++tile) {
          multiply(sums[tile * groups + group], weights[pack] + 2 * tile, inputs);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * tiles * groups; ++i) {
      const float leading = sums[i / 4][0][i % 4];
      // The rests of infinities, and their products with them, mean nothing.
      sums_[i] += is_split && isfinite(leading) ? leading + sums[i / 4][1][i % 4] : leading;
    }
  }

  template <class Sums>
  __device__ __forceinline__ void store(Sums& by_row_and_line) const {
#pragma unroll
    for (int i = 0; i < 4 * tiles * groups; ++i) {
      const int row = i / 4 % groups * group_rows + 2 * cuda::lane_in_quad() + i % 2;
      by_row_and_line[row][i / 4 / groups * tile_lines + cuda::fragment_row(i / 2 % 2)] = sums_[i];
    }
  }

 private:
  using Inputs = cuda::Pack<Input, lane_depth>;
  static constexpr bool is_split = std::is_same_v<Input, float>;

  // A float is multiplied as two TF32 numbers, each with sums of its own, which keeps
  // its range and 22 of its bits; TF32 holds any 16-bit weight exactly.
  __device__ __forceinline__ void multiply(float (&sums)[2][4], const uint4* lines,
                                           const Inputs& inputs) const {
    const uint32_t words[] = {lines[0].x, lines[1].x, lines[0].y, lines[1].y,
                              lines[0].z, lines[1].z, lines[0].w, lines[1].w};
    if constexpr (is_split) {
#pragma unroll
      for (int i = 0; i < lane_depth; i += 2) {
        const float2 upper = cuda::unpack_pair<Weight>(words[i]);
        const float2 lower = cuda::unpack_pair<Weight>(words[i + 1]);
        const float weights[] = {upper.x, lower.x, upper.y, lower.y};
        float2 x{inputs[i], inputs[i + 1]};
        if (rounds_) x = cuda::unpack_pair<Weight>(cuda::pack_pair<Weight>(x.x, x.y));
        multiply_add_tf32(sums[0], weights, x.x, x.y);
        multiply_add_tf32(sums[1], weights, rest_of(x.x), rest_of(x.y));
      }
    } else {
      cuda::multiply_add<Weight>(sums[0], words, inputs.words);
      cuda::multiply_add<Weight>(sums[0], words + 4, inputs.words + 2);
    }
  }

  const Weight* lines_[2 * tiles];
  const Input* rows_[groups];
  int depth_;  // from this lane's first place on
  bool rounds_;
  float sums_[4 * tiles * groups] = {};
};

}  // namespace treadle::matmul::streaming
