// A warp that attends with up to eight rows, to 16 keys at a time.
//
// Both products are transposed, so that the cache lies on the tensor cores' long side. That halves
// the instructions and registers that so few rows would otherwise take. A lane holds two rows,
// from 2 * (lane % 4) on, and of every eight keys or channels the one at lane / 4.
#pragma once

#include <cstdint>

#include "attention/decode/queries.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention::decode {

template <int head_dim, Encoding encoding>
class NarrowStrip {
 public:
  __device__ NarrowStrip(const Arguments& arguments, const Segment& segment)
      : arguments_(arguments), segment_(segment) {
    queries_.load(arguments, segment.rows, cuda::fragment_row(0), encoding);
  }

  // What can wait until the first copies are under way.
  __device__ __forceinline__ void prepare() {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const int query = place_of(arguments_, segment_.rows, own_row(row)).query;
      key_begins_[row] = segment_.band.key_begin(query) - cuda::fragment_row(0);
      key_ends_[row] = segment_.band.key_end(query) - cuda::fragment_row(0);
    }
    clear_begin_ = __shfl_sync(cuda::all_lanes, key_begins_[1], cuda::quad_size - 1);
    clear_end_ = __shfl_sync(cuda::all_lanes, key_ends_[0], 0);
    out_.clear();
    softmax_.clear();
    queries_.finish(arguments_, encoding);
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      factors_[row] = __shfl_sync(cuda::all_lanes, queries_.factor, own_row(row) * cuda::quad_size);
    }
  }

  // The keys from `key` on lie in `stage` from its row `row` on.
  __device__ __forceinline__ void step(uint32_t stage, int row, int key) {
    const float scale = arguments_.softmax_scale;
    Scores scores = multiply_keys(stage, row);
    if (key < clear_begin_ || key + step_keys > clear_end_) apply_band(scores, key);

    if (__any_sync(cuda::all_lanes, softmax_.is_outgrown_by(scores, scale))) {
      RowValues corrections;
      softmax_.raise_maxima(scores, scale, corrections);
#pragma unroll
      for (int i = 0; i < head_dim / 4; ++i) out_.values[i] *= corrections[i % 2];
    }
    softmax_.weigh(scores, scale);
    multiply_values(scores, stage, row);
  }

  // Writes all eight rows, as `RowSum` reads them.
  __device__ __forceinline__ void store(float* rows) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      float* const own = rows + own_row(row) * Shape{head_dim}.result_pitch();
      const float2 totals = softmax_.totals(row);
      if (cuda::fragment_row(0) == 0) *reinterpret_cast<float2*>(own + head_dim) = totals;
#pragma unroll
      for (int pair = 0; pair < head_dim / 8; ++pair) {
        own[channel_of(encoding, cuda::fragment_row(0), pair)] = out_.values[2 * pair + row];
      }
    }
  }

 private:
  using Scores = cuda::Sums<step_keys / 2>;  // of a lane's two rows and two keys
  using Tile = CodedTile<head_dim, encoding>;
  static constexpr int spans = head_dim / Tile::span;

  __device__ __forceinline__ static int own_row(int row) { return 2 * cuda::lane_in_quad() + row; }

  __device__ __forceinline__ Tile tile_of(uint32_t stage, int side, int row) const {
    return {Both<encoding>::template layout<head_dim>(arguments_.plan), side, stage, row,
            Both<encoding>::lane()};
  }

  // Each span has a chain of products of its own.
  __device__ __forceinline__ Scores multiply_keys(uint32_t stage, int row) const {
    const Tile tile = tile_of(stage, 0, row);
    float sums[spans][4] = {};
#pragma unroll
    for (int span = 0; span < spans; ++span) {
      typename Tile::Span squares;
      tile.template read<false, cuda::Quarters::down_first>(squares, span);
#pragma unroll
      for (int i = 0; i < Tile::span_squares; ++i) {
        cuda::multiply_add<OperandOf<encoding>>(
            sums[span], squares[i], queries_.pairs + 2 * (span * Tile::span_squares + i));
      }
    }
    Scores scores;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int span = 1; span < spans; ++span) sums[0][i] += sums[span][i];
      scores(i % 2, i / 2) = sums[0][i] * factors_[i % 2];
    }
    return scores;
  }

  __device__ __forceinline__ void apply_band(Scores& scores, int first_key) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = first_key + i / 2 * 8;
      const bool is_hidden = (key < key_begins_[i % 2]) | (key >= key_ends_[i % 2]);
      scores(i % 2, i / 2) = is_hidden ? -INFINITY : scores(i % 2, i / 2);
    }
  }

  __device__ __forceinline__ void multiply_values(Scores& weights, uint32_t stage, int row) {
    const Tile tile = tile_of(stage, 1, row);
    uint32_t rounded[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rounded[half] = cuda::transpose_matrix(
          cuda::pack_pair<OperandOf<encoding>>(weights(0, half), weights(1, half)));
    }
#pragma unroll
    for (int span = 0; span < spans; ++span) {
      typename Tile::Span squares;
      tile.template read<true, cuda::Quarters::across_first>(squares, span);
#pragma unroll
      for (int i = 0; i < Tile::span_squares; ++i) {
        cuda::multiply_add<OperandOf<encoding>>(out_.values + 4 * (span * Tile::span_squares + i),
                                                squares[i], rounded);
      }
    }
  }

  const Arguments& arguments_;
  const Segment& segment_;
  int key_begins_[cuda::rows_per_lane];  // less this lane's place among the keys
  int key_ends_[cuda::rows_per_lane];
  int clear_begin_;  // the band hides none of the keys between these from any row
  int clear_end_;
  RowValues factors_;  // of the scores
  QueryRow<head_dim> queries_;
  cuda::Sums<head_dim / 2> out_;
  SoftmaxOver<cuda::RowLanes::column> softmax_;
};

}  // namespace treadle::attention::decode
