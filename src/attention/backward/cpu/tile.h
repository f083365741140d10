// The gradients of one tile of rows: it writes their dq, and adds to its unit's dk and dv.
//
// Scores are held as in the forward pass, with rows along the lanes, and so are dq's sums. Those of
// dk and dv have channels along the lanes, and broadcast single scores. So no score is transposed.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "attention/backward/cpu/key_sums.h"
#include "attention/backward/cpu/rows.h"
#include "attention/cpu/panels.h"
#include "attention/cpu/weights.h"

namespace treadle::attention::backward::TREADLE_ISA {

inline constexpr int key_tile = 96;
static_assert(key_tile % strip == 0 && key_tile % block_keys == 0 && key_tile <= longest_key_tile);

class TileGradients {
 public:
  TileGradients(const Problem& problem, const Task& task, const KeySums& sums)
      : problem_(problem),
        call_(problem.forward),
        task_(task),
        sums_(sums),
        first_query_(call_.queries.of(task.tile.sequence).first),
        row_vectors_(ceil_div(task.tile.rows, lanes)),
        dq_channels_(round_up(call_.head_dim, std::max(lanes, strip))),
        stride_(padded(std::max<int64_t>(dq_channels_, round_up(call_.value_dim, lanes)))),
        terms_(row_vectors_),
        queries_(row_vectors_, call_.head_dim),
        d_outs_(row_vectors_, call_.value_dim),
        dq_(row_vectors_, dq_channels_),
        weights_(int64_t{panel_vectors} * key_tile),
        d_scores_(int64_t{panel_vectors} * key_tile),
        keys_((key_tile + strip) * stride_),
        values_((key_tile + strip) * stride_) {}

  // `leader` may be null.
  void run(const Progress* leader, Progress& progress) {
    const CpuTile& tile = task_.tile;
    progress.reach(tile.key_begin);  // its leader sees no earlier key either
    for (int vector = 0; vector < row_vectors_; ++vector) start(vector);
    dq_.clear();

    // Key tiles end at multiples of their size, so a panel's do not depend on its neighbours.
    for (KeyRange keys{tile.key_begin, 0}; keys.begin < tile.key_end; keys.begin = keys.end) {
      keys.end = std::min(round_up(keys.begin + 1, key_tile), tile.key_end);
      if (leader != nullptr) leader->wait_for(keys.end);
      meet_all(keys);
      progress.reach(keys.end);
    }

    for (int vector = 0; vector < row_vectors_; ++vector) finish(vector);
  }

 private:
  // The `RowTerms` of a vector's rows. A shift is in the units of `Scale`, and its rounding is made
  // up for in the exponent.
  struct LaneTerms {
    LaneBands bands;
    Vec shift;
    Vec rounding;
    Vec delta;

    TREADLE_INLINE Vec weight(Vec score, Scale scale) const {
      return exp2_bounded(min(Vec{}, fma(score - shift, splat(scale.of_differences), rounding)));
    }
  };

  // Every panel, from the last to the first, meets what it sees of one tile of keys.
  void meet_all(KeyRange keys) {
    bool is_staged = false;
    const int last = (row_vectors_ - 1) / panel_vectors * panel_vectors;
    for (int vector = last; vector >= 0; vector -= panel_vectors) {
      const int rows = std::min(panel_rows, task_.tile.rows - vector * lanes);
      const KeyRange visible = task_.visible(vector * lanes, vector * lanes + rows, keys);
      if (visible.empty()) continue;
      if (!std::exchange(is_staged, true)) stage(keys);
      const int64_t skipped = (visible.begin - keys.begin) * stride_;
      switch (dq_.width(vector)) {
        case 1: meet<1>(vector, rows, visible, skipped); break;
        case 2: meet<2>(vector, rows, visible, skipped); break;
        default: meet<panel_vectors>(vector, rows, visible, skipped);
      }
    }
  }

  // One panel meets keys that lie `skipped` floats into those staged.
  template <int vectors>
  void meet(int vector, int rows, KeyRange range, int64_t skipped) {
    // scores = k * q, and d_weights = v * d_out
    const int keys = range.count();
    multiply<vectors>(&keys_[skipped], keys, queries_.transposed().column(vector), call_.head_dim,
                      weights_.data());
    multiply<vectors>(&values_[skipped], keys, d_outs_.transposed().column(vector), call_.value_dim,
                      d_scores_.data());

    for (int v = 0; v < vectors; ++v) {
      if (task_.has_score_options) {
        differentiate_with_options(vector + v, &weights_[v], &d_scores_[v], vectors, range);
      } else {
        differentiate(terms_[vector + v], &weights_[v], &d_scores_[v], vectors, range);
      }
    }

    // dv += weights * d_out, dk += d_scores * q, and dq += k * d_scores
    d_outs_.add_to(sums_.dv(range.begin), keys, vector, rows, weights_.data());
    queries_.add_to(sums_.dk(range.begin), keys, vector, rows, d_scores_.data());
    for (int channel = 0; channel < call_.head_dim; channel += strip) {
      prefetch();
      Vec* sums = dq_.column(vector) + int64_t{channel} * vectors;
      multiply_strip<vectors>(&keys_[skipped + channel], 1, stride_, d_scores_.data(), keys,
                              [&](int i, int v, Vec added)
                                  TREADLE_INLINE_LAMBDA { sums[i * vectors + v] += added; });
    }
  }

  template <int vectors>
  [[gnu::noinline]] void multiply(const float* staged, int keys, const Vec* panel, int channels,
                                  Vec* products) {
    for (int key = 0; key < keys; key += strip, products += int64_t{strip} * vectors) {
      prefetch();
      multiply_strip<vectors>(staged + key * stride_, stride_, 1, panel, channels,
                              [&](int i, int v, Vec sum)
                                  TREADLE_INLINE_LAMBDA { products[i * vectors + v] = sum; });
    }
  }

  // Turns one vector's scores into weights, and its d_weights into d_scores.
  void differentiate(const LaneTerms terms, Vec* weights, Vec* d_scores, int64_t stride,
                     KeyRange keys) const {
    const int count = keys.count();
    const auto mask = [&](int begin, int end) {
      for (int at = begin; at < end; ++at) {
        weights[at * stride] = terms.bands.apply(weights[at * stride], Ints{} + (keys.begin + at));
      }
    };
    mask(0, std::min(terms.bands.plain_key_begin() - keys.begin, count));
    mask(std::max(0, terms.bands.plain_key_end() - keys.begin), count);

    const Scale scale = task_.scale;
    for (int64_t at = 0; at < count * stride; at += stride) {
      weights[at] = terms.weight(weights[at], scale);
      const Vec gradient = d_score(weights[at], d_scores[at], terms.delta);
      // A subnormal one would slow down each of the products that it feeds.
      d_scores[at] = abs(gradient) < std::numeric_limits<float>::min() ? Vec{} : gradient;
    }
  }

  // Leaves the weights after dropout, and the gradients of the scores before the softcap.
  [[gnu::noinline]] void differentiate_with_options(int vector, Vec* weights, Vec* d_scores,
                                                    int64_t stride, KeyRange keys) const {
    const ScoreOptions& options = call_.scores;
    const auto multiply_by = [&](const Vec* factors, Vec* values) {
      for (int at = 0; at < keys.count(); ++at) values[at * stride] *= factors[at];
    };
    Vec slopes[key_tile];
    Vec kept[key_tile];
    ScoreTile<lanes> scores(task_, vector * lanes, weights, stride, keys);
    if (options.softcap != 0)
      scores.cap([&](int at, Vec tanh) { slopes[at] = softcap_slope(tanh); });
    scores.add_terms();
    if (options.dropout) {
      std::fill_n(kept, keys.count(), splat(options.dropout.factor));
      ScoreTile<lanes>(task_, vector * lanes, kept, 1, keys).drop();
      multiply_by(kept, d_scores);
    }
    differentiate(terms_[vector], weights, d_scores, stride, keys);
    if (problem_.d_bias) add_to_d_bias(vector, d_scores, stride, keys);
    if (options.softcap != 0) multiply_by(slopes, d_scores);
    if (options.dropout) multiply_by(kept, weights);
  }

  void add_to_d_bias(int vector, const Vec* d_scores, int64_t stride, KeyRange keys) const {
    const int64_t key_stride = problem_.d_bias.key_stride;
    for (int lane = 0; lane < rows_in(vector); ++lane) {
      const auto [query, head] = task_.place_of(vector * lanes + lane);
      float* sums = problem_.d_bias.at(task_.tile.sequence, head, query, keys.begin);
      for (int at = 0; at < keys.count(); ++at)
        sums[at * key_stride] += d_scores[at * stride][lane];
    }
  }

  void stage(KeyRange keys) {
    task_.keys.stage(keys, keys_.data(), stride_);
    task_.values.stage(keys, values_.data(), stride_);
    for (float* staged : {keys_.data(), values_.data()}) {
      std::fill_n(staged + keys.count() * stride_, (strip - 1) * stride_,
                  0.0F);  // for a last strip
    }
    next_prefetch_ = keys.end;
    prefetch_end_ = std::min(keys.end + key_tile, task_.tile.key_end);
  }

  // Fetches the next tile a row at a time, so that no strip waits for memory.
  TREADLE_INLINE void prefetch() {
    if (next_prefetch_ < prefetch_end_) task_.prefetch_key(next_prefetch_++);
  }

  int rows_in(int vector) const { return std::min(lanes, task_.tile.rows - vector * lanes); }

  // `start` and `finish` pass a vector's rows through the memory that later stages keys and values.
  void start(int vector) {
    LaneTerms terms{.bands = task_.start_softmax<lanes>(vector * lanes).bands};
    for (int lane = 0; lane < lanes; ++lane) {
      const int row = vector * lanes + lane;
      if (row + lanes < task_.tile.rows) prefetch_inputs(row + lanes);
      float* const query = &keys_[lane * stride_];
      float* const d_out = &values_[lane * stride_];
      RowTerms own;
      if (row < task_.tile.rows) {
        const Place at = task_.place_of(row);
        own = read_terms(problem_, task_.tile.sequence, first_query_ + at.query, at.head, d_out);
      }
      terms.delta[lane] = own.delta;
      if (own.shift == INFINITY) {
        terms.shift[lane] = INFINITY;
        std::fill_n(query, stride_, 0.0F);
        std::fill_n(d_out, stride_, 0.0F);
        continue;
      }
      task_.read_query(row, query);
      const double shift = own.shift / task_.scale.natural_unit();
      terms.shift[lane] = static_cast<float>(shift);
      terms.rounding[lane] =
          static_cast<float>((terms.shift[lane] - shift) * task_.scale.of_differences);
    }
    terms_[vector] = terms;
    queries_.read(vector, keys_.data(), stride_);
    d_outs_.read(vector, values_.data(), stride_);
  }

  TREADLE_INLINE void prefetch_inputs(int row) const {
    task_.prefetch_query(row);
    task_.prefetch_result(row);
    task_.prefetch(problem_.d_out, call_.out_dtype, row, call_.value_dim);
  }

  void finish(int vector) {
    dq_.write(vector, keys_.data(), stride_);
    for (int lane = 0; lane < rows_in(vector); ++lane) {
      const Place at = task_.place_of(vector * lanes + lane);
      Gradient::of_q(problem_).write(task_.tile.sequence, first_query_ + at.query, at.head,
                                     &keys_[lane * stride_], call_.scale);
    }
  }

  const Problem& problem_;
  const attention::Problem& call_;
  const Task& task_;
  const KeySums& sums_;
  int first_query_;  // the sequence's, as a row of q
  int row_vectors_;
  int64_t dq_channels_;  // whole vectors, and whole strips
  int64_t stride_;       // of staged keys and values
  Scratch<LaneTerms> terms_;
  TileRows queries_;  // scaled
  TileRows d_outs_;
  Panels dq_;
  Scratch<Vec> weights_;   // [key][vector of the panel]; at first the scores
  Scratch<Vec> d_scores_;  // likewise; at first the d_weights
  Scratch<float> keys_;
  Scratch<float> values_;
  int next_prefetch_ = 0;
  int prefetch_end_ = 0;
};

}  // namespace treadle::attention::backward::TREADLE_ISA
