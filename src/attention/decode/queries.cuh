// A quad's row of queries, as the tensor cores take it on either side of a product with the keys.
#pragma once

#include <array>
#include <cstdint>

#include "attention/decode/arguments.cuh"
#include "attention/decode/codes.cuh"

namespace treadle::attention::decode {

// Rows that do not exist repeat the last that does, and so need no care until they are stored.
__device__ __forceinline__ Place place_of(const Arguments& arguments, const GroupRows& rows,
                                          int row) {
  return arguments.division.place(rows, min(row, rows.count - 1));
}

template <int head_dim>
struct QueryRow {
  // Only starts the loads. `encoding` is the keys'.
  __device__ __forceinline__ void load(const Arguments& arguments, const GroupRows& rows, int row,
                                       Encoding encoding) {
    const Place place = place_of(arguments, rows, row);
    const Side& keys = arguments.plan.sides[0];
    const uint16_t* const source = arguments.problem().q.at<uint16_t>(
        rows.batch, rows.first_query_row + place.query, place.head);
    const int unit = 2 * (cuda::unhoisted_lane() % cuda::quad_size);
    const bool is_plain = bits_of(encoding) == 16;
    const int channels = arguments.problem().head_dim;
#pragma unroll
    for (int pair = 0; pair < group_pairs; ++pair) {
      // Quantized keys pair distant channels. Two words then hold two pairs crosswise.
      const int channel = is_plain ? channel_of(encoding, unit, pair)
                                   : channel_of(encoding, unit + pair % 2, pair / 2 * 2);
#pragma unroll
      for (int group = 0; group < head_dim / cache_group; ++group) {
        const auto* const word =
            reinterpret_cast<const uint32_t*>(source + channel + group * cache_group);
        pairs[group * group_pairs + pair] = channel < channels - group * cache_group ? *word : 0;
      }
    }
    factor = arguments.score_scale;
    if (!is_plain) factor *= tensor_scale(keys.storage);
  }

  // Waits for the loads, and gives quantized keys what they need: their order, their rotation, and
  // float16.
  __device__ __forceinline__ void finish(const Arguments& arguments, Encoding encoding) {
    if (bits_of(encoding) == 16) {
      // Changes nothing. In the main loop this wait would also be one for each look-up of a page,
      // with which the loads share a scoreboard.
      pairs[0] = __shfl_sync(cuda::all_lanes, pairs[0], threadIdx.x);
      return;
    }
    Exact exact;
    if (arguments.problem().dtype == DType::bfloat16) {
      uncross<cuda::BFloat16>(exact);
    } else {
      uncross<cuda::Float16>(exact);
    }
    if (arguments.plan.sides[0].storage.rotated) {
#pragma unroll
      for (auto& group : exact) rotate_group(group);
    }
    fit_float16(exact);
  }

  uint32_t pairs[head_dim / 8];
  float factor;  // of its scores

 private:
  using Exact = std::array<float, 2 * group_pairs>[head_dim / cache_group];

  template <class Element>
  __device__ __forceinline__ void uncross(Exact& exact) const {
#pragma unroll
    for (int i = 0; i < head_dim / 8; ++i) {
      const float2 word = cuda::unpack_pair<Element>(pairs[i]);
      const int first = i % group_pairs / 2 * 4 + i % 2;
      exact[i / group_pairs][first] = word.x;
      exact[i / group_pairs][first + 2] = word.y;
    }
  }

  // Scales the row by the power of two that brings its largest value to between 2^13 and 2^14.
  __device__ __forceinline__ void fit_float16(const Exact& exact) {
    float largest = 0;
#pragma unroll
    for (const auto& group : exact) {
#pragma unroll
      for (const float value : group) largest = fmaxf(largest, fabsf(value));
    }
    largest = cuda::reduce_quad(largest, [](float a, float b) { return fmaxf(a, b); });
    const int exponent = min(max(__float_as_int(largest) >> 23, 64), 255) - 127 - 13;
    const float scale = __int_as_float((127 - exponent) << 23);
    factor *= __int_as_float((127 + exponent) << 23);
#pragma unroll
    for (int i = 0; i < head_dim / 8; ++i) {
      const float* const pair = &exact[i / group_pairs][i % group_pairs * 2];
      pairs[i] = cuda::pack_pair<cuda::Float16>(pair[0] * scale, pair[1] * scale);
    }
  }
};

}  // namespace treadle::attention::decode
