// A warp that attends with 16 of a segment's rows, to 16 keys at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/decode/arguments.cuh"
#include "attention/decode/codes.cuh"
#include "attention/softmax.cuh"
#include "cuda/mma.cuh"

namespace treadle::attention::decode {

inline constexpr int step_keys = cuda::square_side;

// Rows that do not exist repeat the last that does, and so need no care until they are stored.
template <int head_dim>
class Strip {
 public:
  __device__ Strip(const Arguments& arguments, const Segment& segment, int first_row)
      : arguments_(arguments),
        segment_(segment),
        first_row_(first_row),
        clear_begin_(cuda::uniform(segment.band.key_begin(place(cuda::fragment_rows - 1).query))),
        clear_end_(cuda::uniform(segment.band.key_end(place(0).query))) {
    load_queries();
    out_.clear();
    softmax_.clear();
  }

  // The keys from `key` on lie in `stage` from its row `row` on.
  template <class Codes>
  __device__ __forceinline__ void step(const unsigned char* stage, int row, int key) {
    const float scale = arguments_.softmax_scale;
    Scores scores;
    multiply_keys<Codes>(scores, stage, row);
    scores.scale_rows(factors_);
    uint32_t dropped = 0;
    if (key < clear_begin_ || key + step_keys > clear_end_ || arguments_.has_options) {
      dropped = apply_options(scores, key);
    }

    if (__any_sync(cuda::all_lanes, softmax_.is_outgrown_by(scores, scale))) {
      RowValues corrections;
      softmax_.raise_maxima(scores, scale, corrections);
      out_.scale_rows(corrections);
    }
    softmax_.weigh(scores, scale);
    if (arguments_.has_options) {
#pragma unroll
      for (int i = 0; i < held; ++i) {
        if ((dropped & 1U << i) != 0) scores.values[i] = 0;
      }
    }
    multiply_values<Codes>(scores, stage, row);
  }

  // Writes the rows that exist, as `RowSum` reads them.
  __device__ __forceinline__ void store(float* rows) {
    const Quantization& storage = values().storage;
    if (storage.rotated) rotate(out_);
    const float scale = tensor_scale(storage);
    const int member = cuda::unhoisted_lane() % cuda::quad_size;
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const float2 totals = softmax_.totals(row);
      if (first_row_ + cuda::fragment_row(row) < segment_.rows.count) {
        float* const own = rows + cuda::fragment_row(row) * Shape{head_dim}.result_pitch();
        if (member == 0) *reinterpret_cast<float2*>(own + head_dim) = totals;
#pragma unroll
        for (int i = 0; i < out_.per_row; ++i) {
          float* const in_first_group =
              own + channel_of(values().encoding, member, i % held_of_group);
          in_first_group[i / held_of_group * cache_group] = out_(row, i) * scale;
        }
      }
      __syncwarp();
    }
  }

 private:
  using Scores = cuda::Sums<step_keys>;
  static constexpr int held = cuda::rows_per_lane * Scores::per_row;

  // Quantized operands are float16.
  template <Encoding encoding>
  using Element = std::conditional_t<encoding == Encoding::bfloat16, cuda::BFloat16, cuda::Float16>;

  struct Place {
    int query;
    int head;
  };

  __device__ __forceinline__ const Side& keys() const { return arguments_.plan.sides[0]; }
  __device__ __forceinline__ const Side& values() const { return arguments_.plan.sides[1]; }

  __device__ __forceinline__ static float tensor_scale(const Quantization& storage) {
    return storage && !storage.has_groups ? *storage.tensor_scale : 1;
  }

  // Of one of the strip's rows.
  __device__ __forceinline__ Place place(int row) const {
    const GroupRows& rows = segment_.rows;
    const unsigned size = arguments_.division.group_size();
    const unsigned index = rows.first + min(first_row_ + row, rows.count - 1);
    return {static_cast<int>(index / size), static_cast<int>(rows.kv_head * size + index % size)};
  }

  __device__ __forceinline__ void load_queries() {
    const Problem& problem = arguments_.problem();
    const uint16_t* rows[cuda::rows_per_lane];
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const Place own = place(cuda::fragment_row(row));
      rows[row] = problem.q.at<uint16_t>(segment_.rows.batch,
                                         segment_.rows.first_query_row + own.query, own.head);
      factors_[row] = arguments_.score_scale * tensor_scale(keys().storage);
    }
    const int member = cuda::unhoisted_lane() % cuda::quad_size;
    if (keys().storage) return convert_queries(rows, member);

#pragma unroll
    for (int i = 0; i < head_dim / 4; ++i) {
      const int chunk = i / cuda::rows_per_lane;
      const auto* const pairs = reinterpret_cast<const uint32_t*>(rows[i % cuda::rows_per_lane]);
      queries_.pairs[i] = chunk < keys().chunks ? __ldg(pairs + member + 4 * chunk) : 0;
    }

    // Changes nothing, but waits for those loads here. In the main loop that wait would also be one
    // for each look-up of a page, with which they share a scoreboard.
    queries_.pairs[0] = __shfl_sync(cuda::all_lanes, queries_.pairs[0], threadIdx.x);
  }

  // To what quantized keys need: their order, their rotation, and float16.
  __device__ __forceinline__ void convert_queries(const uint16_t* const* rows, int member) {
    const bool is_bfloat16 = arguments_.problem().dtype == DType::bfloat16;
    cuda::Sums<head_dim> exact;
#pragma unroll
    for (int i = 0; i < held_of_group; ++i) {
      const int channel = channel_of(keys().encoding, member, i);
#pragma unroll
      for (int row = 0; row < cuda::rows_per_lane; ++row) {
        const uint16_t* const source = rows[row] + channel;
#pragma unroll
        for (int group = 0; group < head_dim / cache_group; ++group) {
          const uint32_t bits = group < keys().groups ? __ldg(source + group * cache_group) : 0;
          exact(row, group * held_of_group + i) = is_bfloat16
                                                      ? cuda::unpack_pair<cuda::BFloat16>(bits).x
                                                      : cuda::unpack_pair<cuda::Float16>(bits).x;
        }
      }
    }
    if (keys().storage.rotated) rotate(exact);
    fit_float16(exact);
    queries_.round_from(exact);
  }

  // Scales each row by the power of two that brings its largest value to between 2^13 and 2^14.
  __device__ __forceinline__ void fit_float16(cuda::Sums<head_dim>& queries) {
    const auto larger = [](float a, float b) { return fmaxf(fabsf(a), fabsf(b)); };
    RowValues scales;
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const float largest = cuda::reduce_quad(cuda::reduce_lane(queries, row, larger), larger);
      const int exponent = min(max(__float_as_int(largest) >> 23, 64), 255) - 127 - 13;
      scales[row] = __int_as_float((127 - exponent) << 23);
      factors_[row] *= __int_as_float((127 + exponent) << 23);
    }
    queries.scale_rows(scales);
  }

  template <class Codes>
  __device__ __forceinline__ void multiply_keys(Scores& scores, const unsigned char* stage,
                                                int row) const {
    scores.clear();
    Codes::with(keys(), [&]<Encoding encoding>() {
      using Tile = CodedTile<head_dim, encoding>;
      const Tile tile{stage + keys().tile_offset, stage + keys().scale_offset,
                      cuda::unhoisted_lane()};
#pragma unroll
      for (int span = 0; span < head_dim / Tile::span; ++span) {
        typename Tile::Span pairs;
        tile.template read<false>(pairs, row, span);
#pragma unroll
        for (int pair = 0; pair < Tile::span_pairs; pair += 2) {
          const uint32_t* const queries = queries_.pairs + 2 * (span * Tile::span_pairs + pair);
          cuda::multiply_add<Element<encoding>>(scores.values, queries, pairs[0] + pair);
          cuda::multiply_add<Element<encoding>>(scores.values + 4, queries, pairs[1] + pair);
        }
      }
    });
  }

  template <class Codes>
  __device__ __forceinline__ void multiply_values(const Scores& weights, const unsigned char* stage,
                                                  int row) {
    Codes::with(values(), [&]<Encoding encoding>() {
      using Tile = CodedTile<head_dim, encoding>;
      const Tile tile{stage + values().tile_offset, stage + values().scale_offset,
                      cuda::unhoisted_lane()};
      cuda::Square<Element<encoding>> rounded;
      rounded.round_from(weights);
#pragma unroll
      for (int span = 0; span < head_dim / Tile::span; ++span) {
        typename Tile::Span pairs;
        tile.template read<true>(pairs, row, span);
#pragma unroll
        for (int pair = 0; pair < Tile::span_pairs; ++pair) {
          const uint32_t column[] = {pairs[0][pair], pairs[1][pair]};
          cuda::multiply_add<Element<encoding>>(out_.values + 4 * (span * Tile::span_pairs + pair),
                                                rounded.pairs, column);
        }
      }
    });
  }

  // Applies the band and score.h's definitions, and gives a bit for each weight that dropout drops.
  // So few scores need nothing faster. They take turns in the first register.
  __device__ __forceinline__ uint32_t apply_options(Scores& scores, int first_key) const {
    const ScoreOptions& options = arguments_.problem().scores;
    const Dropout& dropout = options.dropout;
    const int batch = segment_.rows.batch;
    const Place upper = place(cuda::fragment_row(0));
    const Place lower = place(cuda::fragment_row(1));
    uint32_t dropped = 0;
#pragma unroll 1
    for (int i = 0; i < held; ++i) {
      const int query = (i & 2) == 0 ? upper.query : lower.query;
      const int head = (i & 2) == 0 ? upper.head : lower.head;
      const int key = first_key + 2 * (i & 4) + 2 * cuda::lane_in_quad() + (i & 1);
      float score = scores.values[0];
      if (key < segment_.band.key_begin(query) || key >= segment_.band.key_end(query)) {
        score = -INFINITY;
      } else if (arguments_.has_options) {
        score = options.apply(score, batch, head, query, key, segment_.diagonal);
        if (dropout && !dropout.keeps(dropout.seed(), batch, head, query + dropout.q_offset,
                                      key + dropout.k_offset)) {
          dropped |= 1U << i;
        }
      }
#pragma unroll
      for (int j = 0; j < held; ++j) scores.values[j] = j + 1 < held ? scores.values[j + 1] : score;
    }
    __syncwarp();
    return dropped;
  }

  const Arguments& arguments_;
  const Segment& segment_;
  const int first_row_;
  const int clear_begin_;  // the band hides none of the keys between these from any of its rows
  const int clear_end_;
  RowValues factors_;                               // of the scores
  cuda::Operand<cuda::Float16, head_dim> queries_;  // or bfloat16, as plain keys are
  cuda::Sums<head_dim> out_;
  Softmax softmax_;
};

}  // namespace treadle::attention::decode
