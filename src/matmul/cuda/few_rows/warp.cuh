// A warp's product of 16 or 32 lines of weights with a few rows of a, straight from global memory.
//
// The weights take the tensor cores' long side. A sum does not mind the order of its terms, so each
// lane loads 16 bytes of a line, and the same places of a row, and uses them as they lie.
//
// A quad holds a line, but loads only 64 bytes of it at once, and memory serves whole 128 better.
// So two neighbouring quads load their two lines together, crosswise:
//
//                 first load           second load
//   even quad     line 0, near half    line 1, far half
//   odd quad      line 0, far half     line 1, near half
//
// Each then has the near half of its own line and the far half of the other's. They trade the sums
// of the far halves.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/fragment.cuh"
#include "cuda/instructions.cuh"
#include "cuda/streaming.cuh"
#include "matmul/cuda/few_rows/inputs.cuh"
#include "matmul/cuda/few_rows/plan.h"

namespace treadle::matmul::streaming {

inline constexpr int quad_depth = lane_depth * cuda::quad_size;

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

// `Input` is a's type: the weights', or float.
template <class Weight, class Input, Step step>
class Warp {
 public:
  // Rows that do not exist repeat the last that does.
  __device__ Warp(const Plan& plan, const Offsets& offsets, int first_pair, int first_place) {
    const Product& product = plan.problem.first;
    const int own = cuda::fragment_row(0);
    const int own_depth = first_place + lane_depth * cuda::lane_in_quad();
#pragma unroll
    for (int eight = 0; eight < eights; ++eight) {
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        const std::byte* start = plan.sides[line].line(first_pair + 4 * eight + own / 2);
        lines_[eight][line] =
            reinterpret_cast<const Weight*>(start) + offsets.b + (own_depth + start_in(line));
      }
    }
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const int row = min(group * group_rows + own, static_cast<int>(product.rows) - 1);
      rows_[group] = reinterpret_cast<const Input*>(product.a.data) + offsets.a +
                     row * product.a.row_stride + own_depth;
    }
    depth_ = static_cast<int>(product.depth) - own_depth;
    rounds_ = plan.rounds;
  }

  // Asks the L2 for the start of each line.
  __device__ __forceinline__ void prefetch() const {
    constexpr int prefetched_depth = 512;
    if (cuda::lane_in_quad() != 0 || depth_ == 0) return;
#pragma unroll
    for (const auto& pair : lines_) {
      cuda::prefetch_chunks(is_odd() ? pair[1] : pair[0],
                            min(prefetched_depth, depth_) * int{sizeof(Weight)});
    }
  }

  // A step that `is_whole` tests no load against the end of the lines.
  template <bool is_whole>
  __device__ __forceinline__ void take_step() {
    Inputs inputs[packs][groups];
    if constexpr (loads_inputs_first) {
#pragma unroll
      for (int pack = 0; pack < packs; ++pack) load<is_whole>(inputs[pack], pack * quad_depth);
    }
    uint4 weights[packs][eights];
#pragma unroll
    for (int eight = 0; eight < eights; ++eight) {
#pragma unroll
      for (int pack = 0; pack < packs; ++pack) {
        const int place = pack / 2 * 2 * quad_depth;
        const bool absent = !is_whole && place + start_in(pack % 2) >= depth_;
        weights[pack][eight] = cuda::load_chunk_once(lines_[eight][pack % 2] + place, absent);
      }
    }
    __syncwarp();  // or ptxas puts some of those loads behind the first products
    if (loads_inputs_first && rounds_) {
#pragma unroll
      for (auto& own : inputs) round(own);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // The tensor cores round towards zero, which would add up along a deep product.
      float sums[tiles * groups][2][4] = {};
#pragma unroll
      for (int pack = half; pack < packs; pack += 2) {
        if constexpr (!loads_inputs_first) {
          load<is_whole>(inputs[pack], pack * quad_depth);
          if (rounds_) round(inputs[pack]);
        }
        uint4 lines[eights];
#pragma unroll
        for (int eight = 0; eight < eights; ++eight) {
          lines[eight] = select(is_odd(), weights[pack ^ 1][eight], weights[pack][eight]);
        }
#pragma unroll
        for (int i = 0; i < tiles * groups; ++i) {
          multiply(sums[i], lines + i / groups * 2, inputs[pack][i % groups]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * tiles * groups; ++i) {
        float sum = sums[i / 4][0][i % 4];
        // The rests of infinities, and their products with them, mean nothing.
        if (is_split && isfinite(sum)) sum += sums[i / 4][1][i % 4];
        sums_[i] += half == 0 ? sum : __shfl_xor_sync(cuda::all_lanes, sum, cuda::quad_size);
      }
    }
  }

  // Whether so many places are left.
  __device__ __forceinline__ bool has(int depth) const {
    return __any_sync(cuda::all_lanes, depth_ >= depth);
  }

  __device__ __forceinline__ void advance(int depth) {
#pragma unroll
    for (int i = 0; i < 2 * eights; ++i) lines_[i / 2][i % 2] += depth;
#pragma unroll
    for (const Input*& row : rows_) row += depth;
    depth_ -= depth;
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
  using Inputs = streaming::Inputs<Input>;
  static constexpr int groups = step.groups;
  static constexpr int tiles = step.tiles;
  static constexpr int eights = 2 * tiles;  // of lines, one to a quad
  static constexpr int packs = step.depth / quad_depth;
  static constexpr bool is_split = std::is_same_v<Input, float>;
  static constexpr int most_loaded_bytes = 320;  // 80 of a lane's 128 registers
  static constexpr bool loads_inputs_first =
      packs * (eights * sizeof(uint4) + groups * sizeof(Inputs)) <= most_loaded_bytes;

  __device__ __forceinline__ static bool is_odd() { return (threadIdx.x & cuda::quad_size) != 0; }

  // Where this quad's half of line 0 or 1 begins.
  __device__ __forceinline__ static int start_in(int line) {
    return is_odd() == (line == 1) ? 0 : quad_depth;
  }

  __device__ __forceinline__ static uint4 select(bool is_first, const uint4& a, const uint4& b) {
    return {is_first ? a.x : b.x, is_first ? a.y : b.y, is_first ? a.z : b.z, is_first ? a.w : b.w};
  }

  template <bool is_whole>
  __device__ __forceinline__ void load(Inputs (&inputs)[groups], int place) const {
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      inputs[group] = load_inputs(rows_[group] + place, !is_whole && place >= depth_);
    }
  }

  __device__ __forceinline__ static void round(Inputs (&inputs)[groups]) {
#pragma unroll
    for (Inputs& own : inputs) round_to<Weight>(own);
  }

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
        multiply_add_tf32(sums[0], weights, inputs[i], inputs[i + 1]);
        multiply_add_tf32(sums[1], weights, rest_of(inputs[i]), rest_of(inputs[i + 1]));
      }
    } else {
      cuda::multiply_add<Weight>(sums[0], words, inputs.words);
      cuda::multiply_add<Weight>(sums[0], words + 4, inputs.words + 2);
    }
  }

  const Weight* lines_[eights][2];
  const Input* rows_[groups];
  int depth_;  // from this lane's first place on
  bool rounds_;
  float sums_[4 * tiles * groups] = {};
};

}  // namespace treadle::matmul::streaming
