// Attention for a tile of many rows, which is bound by arithmetic.
//
// Rows lie along the lanes: queries, scores and sums are all held transposed. Both products then
// broadcast single elements of K and V, which need no transposing, and the softmax never crosses
// lanes.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "attention/cpu/panels.h"
#include "attention/cpu/task.h"
#include "attention/cpu/weights.h"

namespace treadle::attention::TREADLE_ISA {

class ManyRows {
 public:
  explicit ManyRows(const Task& task)
      : task_(task),
        row_vectors_(ceil_div(task.tile.rows, lanes)),
        head_dim_(round_up(task.problem.head_dim, lanes)),
        value_dim_(round_up(task.problem.value_dim, std::max(lanes, strip))),
        stride_(padded(std::max(head_dim_, value_dim_))),
        softmaxes_(row_vectors_),
        queries_(row_vectors_, head_dim_),
        sums_(row_vectors_, value_dim_),
        scores_(int64_t{panel_vectors} * key_tile),
        keys_((key_tile + strip) * stride_),
        values_(key_tile * stride_) {}

  void run() {
    prefetch_start();
    for (int vector = 0; vector < row_vectors_; ++vector) start(vector);
    sums_.clear();

    // Key tiles end at multiples of their size, so a panel's do not depend on its neighbours.
    const CpuTile& tile = task_.tile;
    for (KeyRange keys{tile.key_begin, 0}; keys.begin < tile.key_end; keys.begin = keys.end) {
      keys.end = std::min(round_up(keys.begin + 1, key_tile), tile.key_end);
      attend_all(keys);
    }

    for (int vector = 0; vector < row_vectors_; ++vector) finish(vector);
  }

 private:
  static constexpr int key_tile = longest_key_tile;

  // Every panel meets what it sees of one tile of keys.
  void attend_all(KeyRange keys) {
    bool is_staged = false;
    for (int vector = 0; vector < row_vectors_; vector += panel_vectors) {
      const int end_row = std::min(vector * lanes + panel_rows, task_.tile.rows);
      const KeyRange visible = task_.visible(vector * lanes, end_row, keys);
      if (visible.empty()) continue;
      if (!std::exchange(is_staged, true)) stage(keys.begin, keys.count());
      const int64_t skipped = (visible.begin - keys.begin) * stride_;
      switch (queries_.width(vector)) {
        case 1: attend<1>(vector, visible, skipped); break;
        case 2: attend<2>(vector, visible, skipped); break;
        default: attend<panel_vectors>(vector, visible, skipped);
      }
    }
  }

  // One panel meets keys that lie `skipped` floats into those staged.
  template <int vectors>
  void attend(int vector, KeyRange range, int64_t skipped) {
    // scores = k * q
    const int keys = range.count();
    const Vec* queries = queries_.column(vector);
    for (int key = 0; key < keys; key += strip) {
      prefetch();
      Vec* scores = &scores_[int64_t{key} * vectors];
      multiply_strip<vectors>(
          &keys_[skipped + key * stride_], stride_, 1, queries, task_.problem.head_dim,
          [&](int i, int v, Vec score) TREADLE_INLINE_LAMBDA { scores[i * vectors + v] = score; });
    }

    Vec shrink[vectors];
    for (int v = 0; v < vectors; ++v) {
      shrink[v] =
          weigh(task_, (vector + v) * lanes, softmaxes_[vector + v], &scores_[v], vectors, range);
    }

    // sums = shrink * sums + v * weights
    for (int channel = 0; channel < task_.problem.value_dim; channel += strip) {
      prefetch();
      Vec* sums = sums_.column(vector) + int64_t{channel} * vectors;
      multiply_strip<vectors>(&values_[skipped + channel], 1, stride_, scores_.data(), keys,
                              [&](int i, int v, Vec added) TREADLE_INLINE_LAMBDA {
                                sums[i * vectors + v] =
                                    fma(sums[i * vectors + v], shrink[v], added);
                              });
    }
  }

  void stage(int first_key, int keys) {
    task_.keys.stage({first_key, first_key + keys}, keys_.data(), stride_);
    task_.values.stage({first_key, first_key + keys}, values_.data(), stride_);
    std::fill(&keys_[keys * stride_], &keys_[(keys + strip - 1) * stride_],
              0.0F);  // for a last strip
    next_prefetch_ = first_key + keys;
    prefetch_end_ = std::min(next_prefetch_ + key_tile, task_.tile.key_end);
  }

  // Asks for all that a short sequence touches at once, so that its cache misses overlap.
  TREADLE_INLINE void prefetch_start() const {
    const CpuTile& tile = task_.tile;
    const int rows = std::min(tile.rows, key_tile);
    for (int row = 0; row < rows; ++row) task_.prefetch_query(row);
    for (int key = tile.key_begin; key < std::min(tile.key_begin + key_tile, tile.key_end); ++key) {
      task_.prefetch_key(key);
    }
    for (int row = 0; row < rows; ++row) task_.prefetch_result(row);
  }

  // Fetches the next tile a row at a time, so that no strip waits for memory.
  TREADLE_INLINE void prefetch() {
    if (next_prefetch_ < prefetch_end_) task_.prefetch_key(next_prefetch_++);
  }

  // `start` and `finish` transpose a vector's rows, through the memory that later stages keys.
  void start(int vector) {
    std::construct_at(&softmaxes_[vector], task_.start_softmax<lanes>(vector * lanes));
    for (int lane = 0; lane < lanes; ++lane) {
      task_.read_query(vector * lanes + lane, &keys_[lane * stride_]);
    }
    queries_.read(vector, keys_.data(), stride_);
  }

  void finish(int vector) {
    sums_.write(vector, keys_.data(), stride_);
    const Softmax<lanes>& softmax = softmaxes_[vector];
    for (int lane = 0; lane < std::min(lanes, task_.tile.rows - vector * lanes); ++lane) {
      task_.finish(vector * lanes + lane, &keys_[lane * stride_], softmax.maximum[lane],
                   softmax.sum[lane]);
    }
  }

  const Task& task_;
  int row_vectors_;
  int64_t head_dim_;   // rounded up to whole vectors
  int64_t value_dim_;  // and to whole strips, which NEON has wider than a vector
  int64_t stride_;     // of staged keys and values
  Scratch<Softmax<lanes>> softmaxes_;
  Panels queries_;
  Panels sums_;
  Scratch<Vec> scores_;  // [key][vector of the panel]
  Scratch<float> keys_;
  Scratch<float> values_;
  int next_prefetch_ = 0;
  int prefetch_end_ = 0;
};

}  // namespace treadle::attention::TREADLE_ISA
