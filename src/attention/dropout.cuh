// Dropout on a warp's weights in the tensor cores' register layout. It acts after the softmax has
// counted them, and the output then needs `Dropout::factor`.
#pragma once

#include <cstdint>

#include "attention/dropout.h"
#include "cuda/fragment.cuh"
#include "cuda/instructions.cuh"

namespace treadle::attention {

// Where a warp's weights lie. Queries and keys count from their sequence's first.
struct Corner {
  int sequence;
  int head;
  int query;
  int key;
};

// For weights that begin at a multiple of `Dropout::span`, with `k_offset` added.
template <class Element, int keys>
__device__ __forceinline__ void drop(cuda::Operand<Element, keys>& weights, const Dropout& dropout,
                                     Corner corner) {
  const unsigned lane = cuda::unhoisted_lane();
  const uint64_t seed = cuda::unhoisted(dropout.seed());
  const uint32_t first_query = corner.query + dropout.q_offset + lane / cuda::quad_size;
  const uint32_t first_block =
      Dropout::block_of(corner.key + dropout.k_offset) + lane % cuda::quad_size;
#pragma unroll
  for (int row = 0; row < cuda::rows_per_lane; ++row) {
#pragma unroll
    for (int span = 0; span < keys / Dropout::span; ++span) {
      const PhiloxWords words =
          Dropout::draws(seed, corner.sequence, corner.head, first_query + 8 * row,
                         first_block + span * cuda::quad_size);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t& pair = weights.pairs[(4 * span + i) * cuda::rows_per_lane + row];
        if (!dropout.keeps(words.at[i], 0)) pair &= 0xffff0000;
        if (!dropout.keeps(words.at[i], 1)) pair &= 0x0000ffff;
      }
    }
  }
}

// For weights that begin anywhere, at eight times the cost: each has a Philox call.
template <class Element, int keys>
__device__ __forceinline__ void drop_singly(cuda::Operand<Element, keys>& weights,
                                            const Dropout& dropout, Corner corner) {
  static_assert(keys <= 64);
  uint32_t kept = 0;  // a bit for each of the lane's weights, in their order
#pragma unroll 1
  for (int at = 0; at < keys / 2; ++at) {
    const int query = corner.query + cuda::fragment_row(at / 2 % 2);
    const int key = corner.key + at / 4 * 8 + 2 * cuda::lane_in_quad() + at % 2;
    const bool keeps = dropout.keeps(dropout.seed(), corner.sequence, corner.head,
                                     query + dropout.q_offset, key + dropout.k_offset);
    kept |= (keeps ? 1U : 0) << at;
  }
#pragma unroll
  for (int i = 0; i < keys / 4; ++i) {
    if ((kept & 1U << 2 * i) == 0) weights.pairs[i] &= 0xffff0000;
    if ((kept & 2U << 2 * i) == 0) weights.pairs[i] &= 0x0000ffff;
  }
}

}  // namespace treadle::attention
