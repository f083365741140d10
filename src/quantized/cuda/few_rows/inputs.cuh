// A warp's span of x, which stays in its registers as the tensor cores' right side.
//
// Whatever x's dtype, the operands are float16. Each row of the span is multiplied by a power of
// two that takes its largest value to about 2^14, so any range fits, and a 16-bit value is exact
// unless it is over 2^22 times smaller than that one. A float32 value is the sum of two operands.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/fragment.cuh"
#include "cuda/instructions.cuh"
#include "quantized/cuda/few_rows/plan.h"

namespace treadle::quantized::spans {

inline constexpr int run_depth = run_steps * step_depth;
inline constexpr int span_runs = span_steps / run_steps;

// A lane's values as they lie in memory, loaded 16 bytes at a time. What x lacks is 0.
template <int groups>
class RawInputs {
 public:
  __device__ __forceinline__ RawInputs(const matmul::Product& product, int first_row, int first) {
    const unsigned lane = cuda::unhoisted_lane();
    const int own_row = first_row + static_cast<int>(lane / cuda::quad_size);
    const int place = static_cast<int>(lane % cuda::quad_size);
    const Matrix& x = product.a;
    const auto depth_of = [&](int row) {
      return row < product.rows ? static_cast<int>(product.depth) - first : 0;
    };
    if (groups == 2 && x.dtype == DType::float32) {
      const float* const own = reinterpret_cast<const float*>(x.data) + own_row * x.row_stride +
                               first + lane_depth * place;
#pragma unroll
      for (int step = 0; step < span_steps; ++step) {
        if (step / run_steps * run_depth >= depth_of(own_row)) continue;
        chunks_[step] = *reinterpret_cast<const uint4*>(own + step * step_depth);
      }
      return;
    }
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const int row = own_row + group * group_rows;
      const uint16_t* const own = reinterpret_cast<const uint16_t*>(x.data) + row * x.row_stride +
                                  first + place % 2 * step_depth + place / 2 * 2 * lane_depth;
#pragma unroll
      for (int run = 0; run < span_runs; ++run) {
        if (run * run_depth >= depth_of(row)) continue;
        chunks_[group * span_runs + run] = *reinterpret_cast<const uint4*>(own + run * run_depth);
      }
    }
  }

  // Value i of the lane's four of a step, where x is float32.
  __device__ __forceinline__ float value(int step, int i) const {
    const uint4& four = chunks_[step];
    return __uint_as_float(i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w);
  }

  // The lane's four values of each step, where x has 16 bits. An even lane has loaded its own and
  // its neighbour's of a run's first step, and an odd lane those of the second, so the two trade.
  __device__ __forceinline__ void trade(int group, uint2 (&words)[span_steps]) const {
    const bool is_odd = cuda::unhoisted_lane() % 2 != 0;
    const auto traded = [&](uint32_t low, uint32_t high) {
      const uint32_t taken = __shfl_xor_sync(cuda::all_lanes, is_odd ? low : high, 1);
      return make_uint2(is_odd ? taken : low, is_odd ? high : taken);
    };
#pragma unroll
    for (int run = 0; run < span_runs; ++run) {
      const uint4& chunk = chunks_[group * span_runs + run];
      const uint2 early = traded(chunk.x, chunk.z);
      const uint2 late = traded(chunk.y, chunk.w);
      words[run * run_steps] = {early.x, late.x};
      words[run * run_steps + 1] = {early.y, late.y};
    }
  }

 private:
  uint4 chunks_[groups * span_runs] = {};
};

template <class To, class From>
__device__ __forceinline__ To as(const From& bits) {
  return reinterpret_cast<const To&>(bits);
}

// Two floats as pairs of float16 numbers, which add up to their first 22 bits.
struct Split {
  __device__ __forceinline__ Split(float low, float high)
      : leading(cuda::pack_pair<cuda::Float16>(low, high)) {
    const float2 taken = cuda::unpack_pair<cuda::Float16>(leading);
    rest = cuda::pack_pair<cuda::Float16>(low - taken.x, high - taken.y);
  }

  uint32_t leading;
  uint32_t rest;
};

template <class Reader, int groups>
class Inputs {
 public:
  __device__ __forceinline__ Inputs(const RawInputs<groups>& raw, DType dtype) {
    if (dtype == DType::float16) {
      convert<cuda::Float16, __half2>(raw);
    } else if (groups == 1 || dtype == DType::bfloat16) {
      convert<cuda::BFloat16, __nv_bfloat162>(raw);
    } else if constexpr (groups == 2) {
      split(raw);
    }
    if constexpr (Reader::has_offsets) average_runs();
  }

  // What undoes the scale of row 0 or 1 of those for which the lane has sums.
  __device__ __forceinline__ float unscale(int group, int row) const {
    float power;  // made anew at each use, which spares three registers
    asm volatile("prmt.b32 %0, %1, 0, %2;"
                 : "=f"(power)
                 : "r"(unscales_), "r"((2 * group + row) << 12 | 0x444));
    return power;
  }

  uint32_t steps[groups][span_steps][2];  // in the order of `Codes`
  uint32_t run_means[groups][2];          // leading bits and rests, which offsets multiply

 private:
  // Returns the scale of the lane's row, given the largest magnitude that the lane holds.
  template <class Element>
  __device__ __forceinline__ float choose_scale(int group, float largest) {
    constexpr int one = 127, target = 14, mantissa_bits = 23;
    constexpr int least =
        std::is_same_v<Element, cuda::Float16> ? one - target : 1;  // it fits Element
    largest = cuda::reduce_quad(largest, [](float a, float b) { return fmaxf(a, b); });
    const int exponent = max((__float_as_int(largest) >> mantissa_bits & 0xff) - target, least);
    const uint32_t top_byte = (exponent + 1) / 2;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const unsigned holder =
          (cuda::unhoisted_lane() % cuda::quad_size * 2 + row) * cuda::quad_size;
      unscales_ |= __shfl_sync(cuda::all_lanes, top_byte, holder) << 8 * (2 * group + row);
    }
    return __uint_as_float(2 * (one - top_byte) << mantissa_bits);
  }

  template <class Element, class Pair>
  __device__ __forceinline__ void convert(const RawInputs<groups>& raw) {
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      uint2 own[span_steps];
      raw.trade(group, own);
      Pair highest{};
      Pair lowest{};
#pragma unroll
      for (const uint2& words : own) {
        highest = __hmax2(__hmax2(highest, as<Pair>(words.x)), as<Pair>(words.y));
        lowest = __hmin2(__hmin2(lowest, as<Pair>(words.x)), as<Pair>(words.y));
      }
      const Pair both = __hmax2(highest, __hneg2(lowest));
      const float scale =
          choose_scale<Element>(group, fmaxf(__low2float(both), __high2float(both)));
#pragma unroll
      for (int step = 0; step < span_steps; ++step) {
        const auto by = static_cast<Element>(scale * (1.0F / Reader::gain(step)));
        const Pair early = __hmul2_rn(as<Pair>(own[step].x), Pair{by, by});
        const Pair late = __hmul2_rn(as<Pair>(own[step].y), Pair{by, by});
        if constexpr (std::is_same_v<Element, cuda::Float16>) {
          steps[group][step][0] = as<uint32_t>(__lows2half2(early, late));
          steps[group][step][1] = as<uint32_t>(__highs2half2(early, late));
        } else {
          const float2 first = cuda::unpack_pair<Element>(as<uint32_t>(early));
          const float2 second = cuda::unpack_pair<Element>(as<uint32_t>(late));
          steps[group][step][0] = cuda::pack_pair<cuda::Float16>(first.x, second.x);
          steps[group][step][1] = cuda::pack_pair<cuda::Float16>(first.y, second.y);
        }
      }
    }
  }

  __device__ __forceinline__ void split(const RawInputs<groups>& raw) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < span_steps * lane_depth; ++i) {
      largest = fmaxf(largest, fabsf(raw.value(i / lane_depth, i % lane_depth)));
    }
    const float scale = choose_scale<float>(0, largest);
    unscales_ |= unscales_ << 16;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int step = 0; step < span_steps; ++step) {
        const float by = scale * (1.0F / Reader::gain(step));
        const Split pair(raw.value(step, i) * by, raw.value(step, i + 2) * by);
        steps[0][step][i] = pair.leading;
        steps[1][step][i] = pair.rest;
      }
    }
  }

  // Multiplies by a matrix whose line r averages run r.
  __device__ __forceinline__ void average_runs() {
    const unsigned own_run = cuda::unhoisted_lane() / cuda::quad_size;
    float means[groups][4] = {};
#pragma unroll
    for (int step = 0; step < span_steps; ++step) {
      const float share = static_cast<float>(Reader::gain(step)) / run_depth;
      const uint32_t shares =
          own_run == step / run_steps ? cuda::pack_pair<cuda::Float16>(share, share) : 0;
      const uint32_t selector[] = {shares, 0, shares, 0};
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        cuda::multiply_add<cuda::Float16>(means[group], selector, steps[group][step]);
      }
    }
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const Split pair(means[group][0], means[group][1]);
      run_means[group][0] = cuda::transpose_matrix(pair.leading);
      run_means[group][1] = cuda::transpose_matrix(pair.rest);
    }
  }

  uint32_t unscales_ = 0;  // the top bytes of four floats, whose other bits are 0
};

}  // namespace treadle::quantized::spans
