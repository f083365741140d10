// One thread's piece of a call: where its queries, keys and values lie, and where its results go.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/cpu/schedule.h"
#include "attention/cpu/softmax.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace treadle::attention::TREADLE_ISA {

inline std::byte* address_in(const View& view, DType dtype, int64_t batch, int64_t row,
                             int64_t head) {
  const int64_t offset =
      batch * view.batch_stride + row * view.row_stride + head * view.head_stride;
  return static_cast<std::byte*>(view.data) + offset * size_of(dtype);
}

// Asks for a row in L2. Rows usually lie too far apart for the hardware to foresee them.
// Callers are inlined too, since GCC drops a call to a function that only prefetches.
TREADLE_INLINE void prefetch_row(const std::byte* row, int bytes) {
  for (int at = 0; at < bytes; at += cache_line_bytes) __builtin_prefetch(row + at, 0, 2);
  __builtin_prefetch(row + bytes - 1, 0, 2);
}

// Fills whole vectors with `change(elements)`. Zeros follow the last element.
template <class Element, class Change>
TREADLE_INLINE void widen_row(const Element* row, int64_t stride, int channels, float* floats,
                              const Change& change) {
  int at = 0;
  for (; stride == 1 && at + lanes <= channels; at += lanes) {
    store(floats + at, change(load(row + at)));
  }
  for (; at < channels; at += lanes) {
    const Element* first = row + at * stride;
    const int count = std::min(lanes, channels - at);
    store(floats + at,
          change(stride == 1 ? load_first(first, count) : load_strided(first, stride, count)));
  }
}

// Writes one row of out, and of lse if it is wanted. Overwrites `sums`, which fill whole vectors.
inline void write_result(const Problem& problem, int batch, int row, int head, float* sums,
                         float maximum, float sum) {
  const float inverse = 1 / sum;
  for (int channel = 0; channel < problem.value_dim; channel += lanes) {
    store(sums + channel, sum == 0 ? Vec{} : load(sums + channel) * inverse);
  }
  write_floats(problem.dtype, address_in(problem.out, problem.dtype, batch, row, head),
               problem.out.channel_stride, problem.value_dim, sums);
  if (problem.lse.data == nullptr) return;
  *problem.lse.at<float>(batch, row, head) = Scale(problem.scale).log_sum(maximum, sum);
}

// The keys, or the values, of one sequence and head.
struct KeyRows {
  DType dtype;
  const std::byte* first;
  int64_t row_bytes;  // from one to the next
  int64_t channel_stride;
  int channels;

  KeyRows(const View& view, DType dtype, int batch, int first_row, int head, int channels)
      : dtype(dtype),
        first(address_in(view, dtype, batch, first_row, head)),
        row_bytes(view.row_stride * size_of(dtype)),
        channel_stride(view.channel_stride),
        channels(channels) {}

  const std::byte* operator[](int key) const { return first + key * row_bytes; }

  // Copies `count` rows as floats, each followed by zeros up to a whole vector.
  void stage(int first_key, int count, float* floats, int64_t stride) const {
    with_element(dtype, [&, *this]<class Element>(Element) {
      for (int key = 0; key < count; ++key) {
        widen_row(reinterpret_cast<const Element*>((*this)[first_key + key]), channel_stride,
                  channels, floats + key * stride, [](Vec v) { return v; });
      }
    });
  }

  TREADLE_INLINE void prefetch(int key) const {
    if (channel_stride == 1) prefetch_row((*this)[key], channels * size_of(dtype));
  }
};

// The results of rows over parts of their keys, for one KV head.
class Partials {
 public:
  static int64_t floats_each(const Problem& problem) {
    return round_up(problem.value_dim, lanes) + lanes;
  }

  Partials(const Problem& problem, float* memory) : memory_(memory), each_(floats_each(problem)) {}

  float* sums(int64_t index) const { return memory_ + index * each_; }
  float& maximum(int64_t index) const { return sums(index)[each_ - 2]; }
  float& sum(int64_t index) const { return sums(index)[each_ - 1]; }

 private:
  float* memory_;
  int64_t each_;
};

// Its rows are numbered from 0, and its keys as in the sequence.
class Task {
 public:
  const Problem& problem;
  const CpuTile& tile;
  const Scale scale;
  const KeyRows keys;
  const KeyRows values;

  Task(const Problem& problem, const CpuTile& tile, int kv_head, Partials partials)
      : Task(problem, tile, kv_head, partials, problem.keys.of(tile.sequence)) {}

  // No row up to this one sees a key from here on.
  int key_end(int row) const { return std::min(tile.key_end, band_.key_end(place_of(row).query)); }

  // For a vector whose lanes repeat the `rows` rows from `first_row` on.
  template <int rows>
  Softmax<rows> start_softmax(int first_row) const {
    const Band part{std::min(band_.keys, tile.key_end), band_.reach};
    const auto query_of = [&](int lane) { return place_of(first_row + lane % rows).query; };
    return {.scoring = Scoring(part, query_of)};
  }

  // Fills whole vectors with a row's scaled query and zeros. Rows past the tile's are zero.
  void read_query(int row, float* floats) const {
    if (row >= tile.rows) {
      std::fill_n(floats, round_up(problem.head_dim, lanes), 0.0F);
      return;
    }
    const void* source = address_of(problem.q, row);
    with_element(problem.dtype, [&, factor = scale.of_queries]<class Element>(Element) {
      widen_row(static_cast<const Element*>(source), problem.q.channel_stride, problem.head_dim,
                floats, [factor](Vec v) { return v * factor; });
    });
  }

  TREADLE_INLINE void prefetch_query(int row) const { prefetch(problem.q, row, problem.head_dim); }

  TREADLE_INLINE void prefetch_key(int key) const {
    keys.prefetch(key);
    values.prefetch(key);
  }

  TREADLE_INLINE void prefetch_result(int row) const {
    if (tile.first_partial < 0) prefetch(problem.out, row, problem.value_dim);
  }

  // Takes a row's weighted sums of values, which fill whole vectors and may be overwritten.
  void finish(int row, float* sums, float maximum, float sum) const {
    if (tile.first_partial < 0) {
      const auto [query, head] = place_of(row);
      write_result(problem, tile.sequence, queries_.first + query, head, sums, maximum, sum);
      return;
    }
    const int64_t index = tile.first_partial + row;
    std::copy_n(sums, round_up(problem.value_dim, lanes), partials_.sums(index));
    partials_.maximum(index) = maximum;
    partials_.sum(index) = sum;
  }

 private:
  struct Place {
    int query;
    int head;
  };

  Task(const Problem& problem, const CpuTile& tile, int kv_head, Partials partials, Rows key_rows)
      : problem(problem),
        tile(tile),
        scale(problem.scale),
        keys(problem.k, problem.dtype, tile.sequence, key_rows.first, kv_head, problem.head_dim),
        values(problem.v, problem.dtype, tile.sequence, key_rows.first, kv_head, problem.value_dim),
        queries_(problem.queries.of(tile.sequence)),
        band_(Band::of(problem.masking, queries_.count, key_rows.count)),
        group_size_(problem.group_size()),
        first_head_(kv_head * group_size_),
        first_query_(static_cast<int>(tile.first_row / group_size_)),
        first_member_(static_cast<int>(tile.first_row % group_size_)),
        partials_(partials) {}

  Place place_of(int row) const {
    if (group_size_ == 1) return {first_query_ + row, first_head_};  // saves a division
    const int member = first_member_ + row;
    return {first_query_ + member / group_size_, first_head_ + member % group_size_};
  }

  const std::byte* address_of(const View& view, int row) const {
    const auto [query, head] = place_of(row);
    return address_in(view, problem.dtype, tile.sequence, queries_.first + query, head);
  }

  TREADLE_INLINE void prefetch(const View& view, int row, int channels) const {
    if (view.channel_stride != 1) return;
    prefetch_row(address_of(view, row), channels * size_of(problem.dtype));
  }

  Rows queries_;
  Band band_;
  int group_size_;
  int first_head_;
  int first_query_;
  int first_member_;
  Partials partials_;
};

}  // namespace treadle::attention::TREADLE_ISA
