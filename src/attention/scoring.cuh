// The options of score.h on a warp's scores in the tensor cores' register layout. Each is a pass
// over the registers behind a branch that the whole warp takes.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <numbers>

#include "attention/mask.cuh"
#include "attention/problem.h"
#include "cuda/fragment.cuh"

namespace treadle::attention {

// The keys of which a quad holds two columns in each of four registers of a row.
inline constexpr int quad_span = 32;
static_assert(quad_span == Dropout::span);

// How a call's scales are shared between `Scorer` and the softmax. The last multiplication is left
// to the softmax, where it is free.
struct Scales {
  explicit Scales(const Problem& problem) {
    const ScoreOptions& options = problem.scores;
    const bool caps = options.softcap != 0;
    const float last = caps ? options.softcap : problem.scale;
    const bool leaves_it =
        !options.slopes && !options.bias && last >= FLT_MIN && last <= FLT_MAX / 2;
    before_tanh = caps ? static_cast<float>(std::clamp<double>(
                             1.0 * problem.scale / options.softcap, -FLT_MAX, FLT_MAX))
                       : 0;
    own = leaves_it ? 1 : last;
    softmax = static_cast<float>((leaves_it ? last : 1) * std::numbers::log2e);
  }

  float before_tanh;
  float own;
  float softmax;  // positive, and times log2(e)
};

// A warp's 16 queries. Queries and keys count from their sequence's first.
struct Strip {
  int sequence;
  int head;
  int first_query;
  int queries;   // how many of them exist; perhaps none, or more than 16
  int keys;      // of the sequence
  int diagonal;  // of its query 0
  float slope;
};

// Scores outside the sequence come out as anything, so the band's mask must follow.
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const ScoreOptions& options, const Scales& scales, Strip strip)
      : options_(options), scales_(scales), strip_(strip) {
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane_));  // for the reason that `per_call` gives
  }

  // A tile of a 16-bit bias that `is_packed`, eight neighbouring keys to a chunk. Reading a lane's
  // own pairs instead would use half of each sector.
  template <int keys>
  struct BiasChunks {
    bool are_read;
    uint32_t words[cuda::rows_per_lane][keys / 8];
  };

  // Starts the loads of the usual kind of bias, so that they can overlap the product q . k.
  template <int keys>
  __device__ __forceinline__ BiasChunks<keys> read_ahead(int first_key) const {
    const ScoreView& bias = options_.bias;
    BiasChunks<keys> tile{};  // left undefined, its registers would count as live everywhere
    tile.are_read = bias && strip_.queries > 0 && bias.dtype != DType::float32 &&
                    is_packed<uint16_t, keys>(bias, first_key);
    if (!tile.are_read) return tile;
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const auto* chunks = reinterpret_cast<const uint4*>(row_of<uint16_t>(bias, row, first_key));
#pragma unroll
      for (int span = 0; span < keys / quad_span; ++span) {
        const uint4 chunk = __ldg(chunks + span * cuda::quad_size + lane_in_quad());
        const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) tile.words[row][4 * span + i] = words[i];
      }
    }
    return tile;
  }

  // Turns q . k into what `Scales::softmax` multiplies. `blocks_differ` is false if the block mask
  // is known to show the whole tile.
  template <int keys>
  __device__ __forceinline__ void apply(cuda::Sums<keys>& scores, BiasChunks<keys> ahead,
                                        int first_key, bool blocks_differ) const {
    const bool has_scores = strip_.queries > 0 && first_key < strip_.keys;
    const bool adds_bias = options_.bias && has_scores;
    if (options_.softcap != 0) cap(scores);
    if (options_.slopes) add_alibi(scores, first_key, scales_.own);
    const float scale = options_.slopes ? 1 : scales_.own;
    if (adds_bias) add_bias(scores, ahead, first_key, scale);
    if (!adds_bias && scale != 1) scores.scale_rows({scale, scale});

    if ((options_.mask || blocks_differ) && has_scores) {
      uint32_t hidden[cuda::rows_per_lane]{};
      if (options_.mask) read_mask<keys>(first_key, hidden);
      if (blocks_differ) read_blocks<keys>(first_key, hidden);
      __syncwarp();
#pragma unroll
      for (int row = 0; row < cuda::rows_per_lane; ++row) hide(scores, row, hidden[row]);
    }
  }

  // Asks the L2 for the bias and the mask of a later tile.
  template <int keys>
  __device__ __forceinline__ void prefetch(int first_key) const {
    const int row = lane_ % cuda::fragment_rows;
    const int key = first_key + lane_ / cuda::fragment_rows * (keys / 2);
    const auto fetch = [&](const ScoreView& view, int element_bytes) {
      if (view && row < strip_.queries && key < strip_.keys) {
        const int64_t index =
            view.index(strip_.sequence, strip_.head, strip_.first_query + row, key);
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(view.data) +
                                                      index * element_bytes));
      }
    };
    if (!options_.bias && !options_.mask) return;
    fetch(options_.bias, options_.bias.dtype == DType::float32 ? 4 : 2);
    fetch(options_.mask, 1);
    __syncwarp();
  }

  // Zeroes the weights that dropout drops, after the softmax has counted them. The output then
  // needs `Dropout::factor`. `first_key` and `k_offset` are multiples of `quad_span`.
  template <class Element, int keys>
  __device__ __forceinline__ void drop(cuda::Operand<Element, keys>& weights, int first_key) const {
    const Dropout& dropout = options_.dropout;
    if (!dropout) return;
    const uint64_t seed = per_call(dropout.seed());
    const uint32_t first_block = Dropout::block_of(first_key + dropout.k_offset) + lane_in_quad();
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const uint32_t query = strip_.first_query + fragment_row(row) + dropout.q_offset;
#pragma unroll
      for (int span = 0; span < keys / quad_span; ++span) {
        const PhiloxWords words = Dropout::draws(seed, strip_.sequence, strip_.head, query,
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

 private:
  // Keeps the compiler from hoisting what follows from `value` out of a kernel's main loop, where
  // it would hold registers whether the option is used or not.
  template <class Word>
  __device__ __forceinline__ static Word per_call(Word value) {
    asm volatile("" : "+l"(value));
    return value;
  }

  __device__ __forceinline__ int lane_in_quad() const { return lane_ % cuda::quad_size; }
  __device__ __forceinline__ int fragment_row(int row) const {
    return lane_ / cuda::quad_size + 8 * row;
  }

  // The column of a lane's `index`th value, less that of its first.
  __device__ __forceinline__ static constexpr int spread(int index) {
    return index / 2 * 8 + index % 2;
  }

  // A lane's row 0 or 1. One that does not exist reads the last that does.
  __device__ __forceinline__ int query(int row) const {
    return strip_.first_query + min(fragment_row(row), strip_.queries - 1);
  }

  template <class Element>
  __device__ __forceinline__ const Element* row_of(const ScoreView& view, int row, int key) const {
    return static_cast<const Element*>(view.data) +
           view.index(strip_.sequence, strip_.head, query(row), key);
  }

  // Whether the tile lies inside the sequence, in rows that can be read eight elements at a time.
  template <class Element, int keys>
  __device__ __forceinline__ bool is_packed(const ScoreView& view, int first_key) const {
    const Element* first = static_cast<const Element*>(view.data) +
                           view.index(strip_.sequence, strip_.head, 0, first_key);
    return view.key_stride == 1 && view.query_stride % 8 == 0 && first_key + keys <= strip_.keys &&
           reinterpret_cast<uintptr_t>(first) % (8 * sizeof(Element)) == 0;
  }

  template <int keys>
  __device__ __forceinline__ void cap(cuda::Sums<keys>& scores) const {
#pragma unroll
    for (float& score : scores.values) {
      asm("tanh.approx.f32 %0, %1;" : "=f"(score) : "f"(score * scales_.before_tanh));
    }
  }

  template <int keys>
  __device__ __forceinline__ void add_alibi(cuda::Sums<keys>& scores, int first_key,
                                            float scale) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const auto distance =
          static_cast<float>(strip_.diagonal + query(row) - first_key - 2 * lane_in_quad());
#pragma unroll
      for (int i = 0; i < scores.per_row; ++i) {
        scores(row, i) = fmaf(fabsf(distance - spread(i)), -strip_.slope, scores(row, i) * scale);
      }
    }
  }

  // A bias of -inf hides even a NaN. As C++, the three callers' copies would be merged into one,
  // which takes a second set of registers.
  __device__ __forceinline__ static void add(float& score, float scale, float bias) {
    asm volatile(
        "{ .reg .pred hides; setp.eq.f32 hides, %2, 0fFF800000;\n"
        "selp.f32 %0, 0f00000000, %0, hides; fma.rn.f32 %0, %0, %1, %2; }"
        : "+f"(score)
        : "f"(scale), "f"(bias));
  }

  template <int keys>
  __device__ __forceinline__ void add_bias(cuda::Sums<keys>& scores, BiasChunks<keys>& ahead,
                                           int first_key, float scale) const {
    const ScoreView& bias = options_.bias;
    if (ahead.are_read) {
#pragma unroll
      for (auto& own : ahead.words) {
#pragma unroll
        for (int i = 0; i < keys / 8; i += cuda::quad_size) cuda::transpose_quad(own + i);
      }
      if (bias.dtype == DType::float16) {
        add_pairs<cuda::Float16>(scores, scale, ahead.words);
      } else {
        add_pairs<cuda::BFloat16>(scores, scale, ahead.words);
      }
      return;
    }

#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      uint32_t words[keys / cuda::quad_size];
      if (bias.dtype == DType::float32) {
        read_singly<uint32_t>(bias, row, first_key, words);
      } else {
        read_singly<uint16_t>(bias, row, first_key, words);
#pragma unroll
        for (uint32_t& word : words) {
          word = bias.dtype == DType::bfloat16
                     ? word << 16
                     : __float_as_uint(cuda::unpack_pair<cuda::Float16>(word).x);
        }
      }
#pragma unroll
      for (int i = 0; i < scores.per_row; ++i)
        add(scores(row, i), scale, __uint_as_float(words[i]));
    }
  }

  template <class Element, int keys>
  __device__ __forceinline__ static void add_pairs(
      cuda::Sums<keys>& scores, float scale,
      const uint32_t (&pairs)[cuda::rows_per_lane][keys / 8]) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
#pragma unroll
      for (int i = 0; i < scores.per_row; i += 2) {
        const float2 biases = cuda::unpack_pair<Element>(pairs[row][i / 2]);
        add(scores(row, i), scale, biases.x);
        add(scores(row, i + 1), scale, biases.y);
      }
    }
  }

  // A lane's elements of one row, whatever the strides. Those beyond the sequence are zero.
  template <class Element, int count>
  __device__ __forceinline__ void read_singly(const ScoreView& view, int row, int first_key,
                                              uint32_t (&words)[count]) const {
    const int key = first_key + 2 * lane_in_quad();
    const Element* element = row_of<Element>(view, row, key);
    const int64_t stride = per_call(view.key_stride);
    const int remaining = strip_.keys - key;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      words[i] = spread(i) < remaining ? __ldg(element) : 0;
      element = per_call(element + (spread(i + 1) - spread(i)) * stride);
    }
  }

  // A bit for each of four bytes, set where the byte is zero.
  __device__ __forceinline__ static uint32_t zero_bytes(uint32_t word) {
    const uint32_t top_bits = ~(((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
    return top_bits * 0x00204081 >> 28;
  }

  template <int keys>
  __device__ __forceinline__ void read_mask(int first_key,
                                            uint32_t (&hidden)[cuda::rows_per_lane]) const {
    const ScoreView& mask = options_.mask;
    const int own = lane_in_quad();
    if (!is_packed<uint8_t, keys>(mask, first_key)) {
#pragma unroll
      for (int row = 0; row < cuda::rows_per_lane; ++row) {
        uint32_t bytes[keys / cuda::quad_size];
        read_singly<uint8_t>(mask, row, first_key, bytes);
#pragma unroll
        for (int i = 0; i < keys / cuda::quad_size; ++i)
          hidden[row] |= (bytes[i] == 0 ? 1U : 0) << i;
      }
      return;
    }

    // A lane reads eight keys of each span into a byte of bits. Then each lane of the quad takes
    // its two from every byte.
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const auto* chunk = reinterpret_cast<const uint2*>(row_of<uint8_t>(mask, row, first_key));
      uint32_t bits = 0;
#pragma unroll
      for (int span = 0; span < keys / quad_span; ++span) {
        const uint2 bytes = __ldg(chunk + span * cuda::quad_size + own);
        bits |= (zero_bytes(bytes.x) | zero_bytes(bytes.y) << 4) << 8 * span;
      }
#pragma unroll
      for (int lane = 0; lane < cuda::quad_size; ++lane) {
        const uint32_t theirs = __shfl_sync(cuda::all_lanes, bits, lane, cuda::quad_size);
        hidden[row] |= (theirs >> 2 * own & 0x03030303) << 2 * lane;
      }
    }
  }

  template <int keys>
  __device__ __forceinline__ void read_blocks(int first_key,
                                              uint32_t (&hidden)[cuda::rows_per_lane]) const {
    const BlockMask& blocks = options_.block_mask;
    const int end_key = min(first_key + keys, strip_.keys);
    // One turn for each column of blocks.
#pragma unroll 1
    for (int column = first_key / blocks.keys; column * blocks.keys < end_key; ++column) {
      const int begin = column * blocks.keys - first_key;
      const uint32_t bits = bits_from(begin) & ~bits_from(min(begin + blocks.keys, keys));
#pragma unroll
      for (int row = 0; row < cuda::rows_per_lane; ++row) {
        const int64_t index =
            blocks.blocks.index(strip_.sequence, strip_.head, query(row) / blocks.queries, column);
        if (!blocks.blocks.shows(index)) hidden[row] |= bits;
      }
    }
  }

  const ScoreOptions& options_;
  const Scales& scales_;
  Strip strip_;
  unsigned lane_;
};

// `Scorer::drop` for any `k_offset`, at eight times the cost: each weight has a Philox call.
template <class Element, int keys>
__device__ __forceinline__ void drop_singly(cuda::Operand<Element, keys>& weights,
                                            const Dropout& dropout, const Strip& strip,
                                            int first_key) {
  static_assert(keys <= 64);
  uint32_t kept = 0;  // a bit for each of the lane's weights, in their order
#pragma unroll 1
  for (int at = 0; at < keys / 2; ++at) {
    const int query = strip.first_query + cuda::fragment_row(at / 2 % 2);
    const int key = first_key + at / 4 * 8 + 2 * cuda::lane_in_quad() + at % 2;
    const bool keeps = dropout.keeps(dropout.seed(), strip.sequence, strip.head,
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
