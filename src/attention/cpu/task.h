// One thread's piece of a call: where its queries, keys and values lie, and where its results go.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "attention/cpu/key_rows.h"
#include "attention/cpu/schedule.h"
#include "attention/cpu/softmax.h"
#include "cpu/quantized.h"
#include "cpu/simd.h"

namespace treadle::attention::TREADLE_ISA {

inline std::byte* address_in(const View& view, DType dtype, int64_t batch, int64_t row,
                             int64_t head) {
  return static_cast<std::byte*>(view.data) + view.index(batch, row, head) * size_of(dtype);
}

// What a row stands for.
struct Place {
  int query;
  int head;
};

// The results of rows over parts of their keys, for one KV head.
class Partials {
 public:
  static int64_t floats_each(const Problem& problem) {
    return round_up(problem.value_dim, lanes) + lanes;
  }

  Partials() = default;
  Partials(const Problem& problem, float* memory) : memory_(memory), each_(floats_each(problem)) {}

  float* sums(int64_t index) const { return memory_ + index * each_; }
  float& maximum(int64_t index) const { return sums(index)[each_ - 2]; }
  float& sum(int64_t index) const { return sums(index)[each_ - 1]; }

 private:
  float* memory_ = nullptr;
  int64_t each_ = 0;
};

// Its rows are numbered from 0, and its keys as in the sequence.
class Task {
 public:
  const Problem& problem;
  const CpuTile& tile;
  const Scale scale;
  const bool has_score_options;
  const KeyRows keys;
  const KeyRows values;

  Task(const Problem& problem, const CpuTile& tile, int kv_head, Partials partials = {})
      : Task(problem, tile, kv_head, partials, problem.sequence(tile.sequence)) {}

  Place place_of(int row) const {
    if (group_size_ == 1) return {first_query_ + row, first_head_};  // saves a division
    const int member = first_member_ + row;
    return {first_query_ + member / group_size_, first_head_ + member % group_size_};
  }

  int diagonal() const { return diagonal_; }

  // Narrows `keys` by what the band and the masks hide from all the rows [first_row, end_row).
  KeyRange visible(int first_row, int end_row, KeyRange keys) const {
    const int first_query = place_of(first_row).query;
    const int last_query = place_of(end_row - 1).query;
    keys = {std::max(keys.begin, band_.key_begin(first_query)),
            std::min(keys.end, band_.key_end(last_query))};
    if (problem.scores.block_mask) keys = without_hidden_blocks(first_query, last_query + 1, keys);
    if (problem.scores.mask && mask_hides(first_row, end_row, keys)) keys.end = keys.begin;
    return keys;
  }

  // Over all the heads of the group.
  Coverage block_coverage(int query_begin, int query_end, KeyRange keys) const {
    const BlockMask& mask = problem.scores.block_mask;
    const auto of = [&](int member) {
      return mask.coverage(tile.sequence, first_head_ + member, query_begin, query_end, keys.begin,
                           keys.end);
    };
    const Coverage first = of(0);
    for (int member = 1; member < group_size_ && mask.blocks.head_stride != 0; ++member) {
      if (of(member) != first) return Coverage::some;
    }
    return first;
  }

  const uint8_t* mask_row(Place at) const {
    const ScoreView& mask = problem.scores.mask;
    return static_cast<const uint8_t*>(mask.data) + mask.index(tile.sequence, at.head, at.query);
  }

  // For a vector whose lanes repeat the `rows` rows from `first_row` on.
  template <int rows>
  Softmax<rows> start_softmax(int first_row) const {
    Band part = band_;
    part.keys = tile.key_end;
    std::array<int, lanes> queries;
    for (int row = 0; row < rows; ++row) queries[row] = place_of(first_row + row).query;
    for (int lane = rows; lane < lanes; ++lane) queries[lane] = queries[lane - rows];
    return Softmax<rows>::start(LaneBands(part, queries));
  }

  // Fills whole vectors with a row's scaled query, rotated as the keys are, and zeros. Rows past
  // the tile's are zero.
  void read_query(int row, float* floats) const {
    if (row >= tile.rows) {
      std::fill_n(floats, round_up(problem.head_dim, lanes), 0.0F);
      return;
    }
    const void* source = address_of(problem.q, problem.dtype, row);
    with_element(problem.dtype, [&, factor = scale.of_queries]<class Element>(Element) {
      widen_row(static_cast<const Element*>(source), problem.q.channel_stride, problem.head_dim,
                floats, [factor](Vec v) { return v * factor; });
    });
    if (problem.k_storage.rotated) rotate_groups(floats, problem.head_dim);
  }

  // Of a row in any tensor that has q's rows and heads.
  std::byte* address_of(const View& view, DType dtype, int row) const {
    const auto [query, head] = place_of(row);
    return address_in(view, dtype, tile.sequence, queries_.first + query, head);
  }

  TREADLE_INLINE void prefetch(const View& view, DType dtype, int row, int channels) const {
    if (view.channel_stride != 1) return;
    prefetch_row(address_of(view, dtype, row), channels * size_of(dtype));
  }

  TREADLE_INLINE void prefetch_query(int row) const {
    prefetch(problem.q, problem.dtype, row, problem.head_dim);
  }

  TREADLE_INLINE void prefetch_key(int key) const {
    keys.prefetch(key);
    values.prefetch(key);
  }

  TREADLE_INLINE void prefetch_result(int row) const {
    if (tile.first_partial < 0) prefetch(problem.out, problem.out_dtype, row, problem.value_dim);
  }

  // Takes a row's weighted sums of values, which fill whole vectors and may be overwritten.
  void finish(int row, float* sums, float maximum, float sum) const {
    if (tile.first_partial < 0) return write_result(row, sums, maximum, sum);
    const int64_t index = tile.first_partial + row;
    std::copy_n(sums, round_up(problem.value_dim, lanes), partials_.sums(index));
    partials_.maximum(index) = maximum;
    partials_.sum(index) = sum;
  }

 private:
  Task(const Problem& problem, const CpuTile& tile, int kv_head, Partials partials,
       const Sequence& sequence)
      : problem(problem),
        tile(tile),
        scale(problem),
        has_score_options(problem.scores.any()),
        keys(problem, problem.k, problem.k_storage, problem.head_dim, tile.sequence,
             sequence.keys.first, kv_head),
        values(problem, problem.v, problem.v_storage, problem.value_dim, tile.sequence,
               sequence.keys.first, kv_head),
        queries_(sequence.queries),
        band_(sequence.band),
        diagonal_(sequence.diagonal),
        group_size_(problem.group_size()),
        first_head_(kv_head * group_size_),
        first_query_(static_cast<int>(tile.first_row / group_size_)),
        first_member_(static_cast<int>(tile.first_row % group_size_)),
        partials_(partials) {}

  [[gnu::noinline]] KeyRange without_hidden_blocks(int query_begin, int query_end,
                                                   KeyRange keys) const {
    const int width = problem.scores.block_mask.keys;
    const auto hides = [&](int key) {
      return block_coverage(query_begin, query_end, {key, key + 1}) == Coverage::none;
    };
    while (!keys.empty() && hides(keys.begin)) keys.begin = (keys.begin / width + 1) * width;
    while (!keys.empty() && hides(keys.end - 1)) keys.end = (keys.end - 1) / width * width;
    return keys;
  }

  // Says no for a mask whose keys are not neighbours, which would take too long to search.
  [[gnu::noinline]] bool mask_hides(int first_row, int end_row, KeyRange keys) const {
    if (keys.empty() || problem.scores.mask.key_stride != 1) return false;
    for (int row = first_row; row < end_row; ++row) {
      const uint8_t* shows = mask_row(place_of(row));
      uint8_t any = 0;
      for (int key = keys.begin; key < keys.end; ++key) any |= shows[key];
      if (any != 0) return false;
    }
    return true;
  }

  void write_result(int row, float* sums, float maximum, float sum) const {
    const auto [query, head] = place_of(row);
    float factor = 1 / sum;
    if (problem.sinks || problem.lse.data != nullptr) {
      const RowTotal total(scale.natural(maximum), sum, problem.sink(tile.sequence, head));
      factor = total.factor;
      if (problem.lse.data != nullptr) {
        *problem.lse.at<float>(tile.sequence, queries_.first + query, head) = total.lse;
      }
    }
    factor *= problem.scores.dropout.factor;
    for (int channel = 0; channel < problem.value_dim; channel += lanes) {
      store(sums + channel, sum == 0 ? Vec{} : load(sums + channel) * factor);
    }
    if (problem.v_storage.rotated) rotate_groups(sums, problem.value_dim);
    write_floats(
        problem.out_dtype,
        address_in(problem.out, problem.out_dtype, tile.sequence, queries_.first + query, head),
        problem.out.channel_stride, problem.value_dim, sums);
  }

  Rows queries_;
  Band band_;
  int diagonal_;
  int group_size_;
  int first_head_;
  int first_query_;
  int first_member_;
  Partials partials_;
};

}  // namespace treadle::attention::TREADLE_ISA
