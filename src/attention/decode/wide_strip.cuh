// A warp that attends with 16 of a segment's rows, to 16 keys at a time.
#pragma once

#include <cstdint>

#include "attention/decode/queries.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention::decode {

template <int head_dim, class Codes>
class WideStrip {
 public:
  __device__ WideStrip(const Arguments& arguments, const Segment& segment, int first_row)
      : arguments_(arguments),
        segment_(segment),
        first_row_(first_row),
        clear_begin_(cuda::uniform(segment.band.key_begin(place(cuda::fragment_rows - 1).query))),
        clear_end_(cuda::uniform(segment.band.key_end(place(0).query))) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      queries_[row].load(arguments, segment.rows, first_row + cuda::fragment_row(row),
                         encoding_of(0));
    }
  }

  // What can wait until the first copies are under way.
  __device__ __forceinline__ void prepare() {
#pragma unroll
    for (auto& row : queries_) row.finish(arguments_, encoding_of(0));
    out_.clear();
    softmax_.clear();
  }

  // The keys from `key` on lie in `stage` from its row `row` on.
  __device__ __forceinline__ void step(uint32_t stage, int row, int key) {
    const float scale = arguments_.softmax_scale;
    Scores scores;
    multiply_keys(scores, stage, row);
    scores.scale_rows({queries_[0].factor, queries_[1].factor});
    uint32_t dropped = 0;
    if (key < clear_begin_ || key + step_keys > clear_end_ || has_options()) {
      dropped = apply_options(scores, key);
    }

    if (__any_sync(cuda::all_lanes, softmax_.is_outgrown_by(scores, scale))) {
      RowValues corrections;
      softmax_.raise_maxima(scores, scale, corrections);
      out_.scale_rows(corrections);
    }
    softmax_.weigh(scores, scale);
    if (has_options()) {
#pragma unroll
      for (int i = 0; i < held; ++i) {
        if ((dropped & 1U << i) != 0) scores.values[i] = 0;
      }
    }
    multiply_values(scores, stage, row);
  }

  // Writes all 16 rows, as `RowSum` reads them.
  __device__ __forceinline__ void store(float* rows) {
    const int member = cuda::unhoisted_lane() % cuda::quad_size;
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      float* const own = rows + cuda::fragment_row(row) * Shape{head_dim}.result_pitch();
      const float2 totals = softmax_.totals(row);
      if (member == 0) *reinterpret_cast<float2*>(own + head_dim) = totals;
#pragma unroll
      for (int i = 0; i < out_.per_row; ++i) {
        float* const in_first_group =
            own + channel_of(encoding_of(1), 2 * member + i % 2, i / 2 % group_pairs);
        in_first_group[i / 2 / group_pairs * cache_group] = out_(row, i);
      }
    }
  }

 private:
  using Scores = cuda::Sums<step_keys>;
  static constexpr int held = cuda::rows_per_lane * Scores::per_row;

  __device__ __forceinline__ const Side& side(int index) const {
    return arguments_.plan.sides[index];
  }

  __device__ __forceinline__ Encoding encoding_of(int index) const {
    return Codes::encoding_of(side(index));
  }

  __device__ __forceinline__ bool has_options() const {
    return Codes::is_general && arguments_.plan.has_options;
  }

  // Of one of the strip's rows.
  __device__ __forceinline__ Place place(int row) const {
    return place_of(arguments_, segment_.rows, first_row_ + row);
  }

  __device__ __forceinline__ void multiply_keys(Scores& scores, uint32_t stage, int row) const {
    scores.clear();
    Codes::with(side(0), [&]<Encoding encoding>() {
      using Tile = CodedTile<head_dim, encoding>;
      const Tile tile(Codes::template layout<head_dim>(arguments_.plan), 0, stage, row,
                      Codes::lane());
#pragma unroll
      for (int span = 0; span < head_dim / Tile::span; ++span) {
        typename Tile::Span squares;
        tile.template read<false, cuda::Quarters::across_first>(squares, span);
#pragma unroll
        for (int i = 0; i < Tile::span_squares; ++i) {
          const int pair = 2 * (span * Tile::span_squares + i);
          const uint32_t queries[] = {queries_[0].pairs[pair], queries_[1].pairs[pair],
                                      queries_[0].pairs[pair + 1], queries_[1].pairs[pair + 1]};
          cuda::multiply_add<OperandOf<encoding>>(scores.values, queries, squares[i]);
          cuda::multiply_add<OperandOf<encoding>>(scores.values + 4, queries, squares[i] + 2);
        }
      }
    });
  }

  __device__ __forceinline__ void multiply_values(const Scores& weights, uint32_t stage, int row) {
    Codes::with(side(1), [&]<Encoding encoding>() {
      using Tile = CodedTile<head_dim, encoding>;
      const Tile tile(Codes::template layout<head_dim>(arguments_.plan), 1, stage, row,
                      Codes::lane());
      cuda::Square<OperandOf<encoding>> rounded;
      rounded.round_from(weights);
#pragma unroll
      for (int span = 0; span < head_dim / Tile::span; ++span) {
        typename Tile::Span squares;
        tile.template read<true, cuda::Quarters::down_first>(squares, span);
#pragma unroll
        for (int i = 0; i < Tile::span_squares; ++i) {
          float* const sums = out_.values + 8 * (span * Tile::span_squares + i);
          cuda::multiply_add<OperandOf<encoding>>(sums, rounded.pairs, squares[i]);
          cuda::multiply_add<OperandOf<encoding>>(sums + 4, rounded.pairs, squares[i] + 2);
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
      } else if (has_options()) {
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
  QueryRow<head_dim> queries_[cuda::rows_per_lane];
  cuda::Sums<head_dim> out_;
  Softmax softmax_;
};

}  // namespace treadle::attention::decode
