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
#include "cuda/instructions.cuh"

namespace treadle::attention {

// The keys of which a quad holds two columns in each of four registers of a row.
inline constexpr int quad_span = 32;

__device__ __forceinline__ float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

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
    has_own = !leaves_it;
    softmax = static_cast<float>((leaves_it ? last : 1) * std::numbers::log2e);
  }

  float before_tanh;
  float own;
  bool has_own;   // if not, `own` is 1 and nothing is added to the scores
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
      : options_(options), scales_(scales), strip_(strip), lane_(cuda::unhoisted_lane()) {}

  // What the bias and the masks hold for one tile of keys.
  template <int keys>
  struct Inputs {
    int first_key;
    bool adds_bias;
    bool has_chunks;  // of a 16-bit bias that `is_packed`; any other is read as it is added
    bool hides;
    uint32_t chunks[cuda::rows_per_lane][keys / 8];
    uint32_t hidden[cuda::rows_per_lane];  // a bit for each of the lane's scores
  };

  // Needs no scores, so it can run beside their product. `blocks_differ` is false if the block mask
  // is known to show the whole tile.
  template <int keys>
  __device__ __forceinline__ Inputs<keys> read(int first_key, bool blocks_differ) const {
    const bool has_scores = strip_.queries > 0 && first_key < strip_.keys;
    uint32_t hidden[cuda::rows_per_lane]{};
    const bool hides = (options_.mask || blocks_differ) && has_scores;
    if (hides) {
      if (options_.mask) {
        prefetch<keys>(options_.mask, 1, first_key + keys);
        read_mask<keys>(first_key, hidden);
      }
      if (blocks_differ) read_blocks<keys>(first_key, hidden);
      __syncwarp();
    }

    // Chunks left undefined would hold their registers throughout the kernel.
    const ScoreView& bias = options_.bias;
    Inputs<keys> inputs{first_key, bias && has_scores, false, hides, {}, {hidden[0], hidden[1]}};
    if (inputs.adds_bias) {
      inputs.has_chunks =
          bias.dtype != DType::float32 && is_packed<uint16_t, keys>(bias, first_key);
      if (inputs.has_chunks) read_chunks(inputs);
      prefetch<keys>(bias, bias.dtype == DType::float32 ? 4 : 2, first_key + keys);
    }
    return inputs;
  }

  // Turns q . k into what `Scales::softmax` multiplies.
  template <int keys>
  __device__ __forceinline__ void apply(cuda::Sums<keys>& scores, Inputs<keys> inputs) const {
    if (options_.softcap != 0) cap(scores);
    if (!scales_.has_own && !inputs.hides) return;

    if (options_.slopes) add_alibi(scores, inputs.first_key, scales_.own);
    const float scale = options_.slopes ? 1 : scales_.own;
    if (inputs.adds_bias) add_bias(scores, inputs, scale);
    if (!inputs.adds_bias && scale != 1) scores.scale_rows({scale, scale});
    if (inputs.hides) {
#pragma unroll
      for (int row = 0; row < cuda::rows_per_lane; ++row) hide(scores, row, inputs.hidden[row]);
    }
  }

 private:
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

  // Asks the L2 for a later tile.
  template <int keys>
  __device__ __forceinline__ void prefetch(const ScoreView& view, int element_bytes,
                                           int first_key) const {
    const int half = static_cast<int>(lane_ / cuda::fragment_rows);
    const int key = min(first_key + half * (keys / 2), strip_.keys - 1);
    const int row = min(static_cast<int>(lane_ % cuda::fragment_rows), strip_.queries - 1);
    const int64_t index = view.index(strip_.sequence, strip_.head, strip_.first_query + row, key);
    cuda::prefetch_line(static_cast<const char*>(view.data) + index * element_bytes);
  }

  // Eight neighbouring keys to a lane. Reading its own pairs would use half of each sector.
  template <int keys>
  __device__ __forceinline__ void read_chunks(Inputs<keys>& inputs) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const auto* chunks =
          reinterpret_cast<const uint4*>(row_of<uint16_t>(options_.bias, row, inputs.first_key));
#pragma unroll
      for (int span = 0; span < keys / quad_span; ++span) {
        const uint4 chunk = __ldg(chunks + span * cuda::quad_size + lane_in_quad());
        const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) inputs.chunks[row][4 * span + i] = words[i];
      }
    }
  }

  template <int keys>
  __device__ __forceinline__ void cap(cuda::Sums<keys>& scores) const {
#pragma unroll
    for (float& score : scores.values) score = fast_tanh(score * scales_.before_tanh);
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
  __device__ __forceinline__ void add_bias(cuda::Sums<keys>& scores, Inputs<keys>& inputs,
                                           float scale) const {
    const ScoreView& bias = options_.bias;
    if (inputs.has_chunks) {
#pragma unroll
      for (auto& own : inputs.chunks) {
#pragma unroll
        for (int i = 0; i < keys / 8; i += cuda::quad_size) cuda::transpose_quad(own + i);
      }
      if (bias.dtype == DType::float16) {
        add_pairs<cuda::Float16>(scores, scale, inputs.chunks);
      } else {
        add_pairs<cuda::BFloat16>(scores, scale, inputs.chunks);
      }
      return;
    }

#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      uint32_t words[keys / cuda::quad_size];
      if (bias.dtype == DType::float32) {
        read_singly<uint32_t>(bias, row, inputs.first_key, words);
      } else {
        read_singly<uint16_t>(bias, row, inputs.first_key, words);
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
    const int64_t stride = cuda::unhoisted(view.key_stride);
    const int remaining = strip_.keys - key;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      words[i] = spread(i) < remaining ? __ldg(element) : 0;
      element = cuda::unhoisted(element + (spread(i + 1) - spread(i)) * stride);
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

}  // namespace treadle::attention
