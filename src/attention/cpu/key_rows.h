// Where one sequence's keys and values lie, in pages or not, and how they become floats.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "attention/problem.h"
#include "cpu/quantized.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace treadle::attention::TREADLE_ISA {

using namespace cpu;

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

// Keys of a sequence, from `begin` up to `end`.
struct KeyRange {
  int begin;
  int end;

  int count() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

// The rows of one head of a tensor that belong to one sequence, in pages or not. Only those of keys
// that some query sees may be asked for, since the other entries of a page table may hold anything.
class HeadRows {
 public:
  HeadRows(const View& view, int element_bytes, const PageTable& table, int sequence, int first_row,
           int head)
      : table_(&table),
        first_(static_cast<const std::byte*>(view.data) +
               view.index(table ? 0 : sequence, first_row, head) * element_bytes),
        page_bytes_(view.batch_stride * element_bytes),
        row_bytes_(view.row_stride * element_bytes),
        sequence_(sequence) {}

  const std::byte* operator[](int key) const {
    return *table_ ? page(key / table_->page_size) + key % table_->page_size * row_bytes_
                   : first_ + key * row_bytes_;
  }

  // Calls `body(key - keys.begin, row)` for each key of a range that is not empty. Divides once.
  template <class Body>
  TREADLE_INLINE void for_each(KeyRange keys, const Body& body) const {
    const int64_t step = row_bytes_;
    const std::byte* row = (*this)[keys.begin];
    if (!*table_) {
      for (int at = 0; at < keys.count(); ++at) body(at, row + at * step);
      return;
    }
    const int page_size = table_->page_size;
    int entry = keys.begin / page_size;
    int page_end = page_size - keys.begin % page_size;
    for (int at = 0; at < keys.count(); ++at, row += step) {
      if (at == page_end) {
        row = page(++entry);
        page_end += page_size;
      }
      body(at, row);
    }
  }

 private:
  const std::byte* page(int entry) const {
    return first_ + table_->page(sequence_, entry) * page_bytes_;
  }

  const PageTable* table_;
  const std::byte* first_;
  int64_t page_bytes_;  // from one to the next, as is row_bytes_
  int64_t row_bytes_;
  int sequence_;
};

// The keys, or the values, of one sequence and head. Rotated groups stay rotated.
class KeyRows {
 public:
  KeyRows(const Problem& problem, const View& view, const Quantization& storage, int channels,
          int sequence, int first_row, int head)
      : storage_(&storage),
        rows_(view, storage ? 1 : size_of(problem.dtype), problem.page_table, sequence, first_row,
              head),
        scales_(storage.scales, sizeof(Float16), problem.page_table, sequence, first_row, head),
        channel_stride_(view.channel_stride),
        dtype_(problem.dtype),
        channels_(channels),
        bytes_(storage ? channels * bits_of(storage.format) / 8 : channels * size_of(dtype_)) {}

  CacheFormat format() const { return storage_->format; }
  int channels() const { return channels_; }

  // Whether each row is a dense run of whole vectors.
  bool is_dense() const { return channel_stride_ == 1 && channels_ % lanes == 0; }

  void locate(KeyRange keys, const void** rows) const {
    rows_.for_each(keys, [rows](int at, const std::byte* row) { rows[at] = row; });
  }

  // Gives the scales of up to `tile` quantized keys as [group][tile], for `decode`.
  template <int tile>
  void read_scales(KeyRange keys, float* floats) const {
    const int count = channels_ / cache_group * tile;
    const float unit = code_unit(format());
    if (!storage_->has_groups)
      return std::fill(floats, floats + count, *storage_->tensor_scale * unit);
    std::array<Float16, most_groups * tile> halves;
    std::fill_n(halves.data(), count, Float16{});
    const int64_t stride = storage_->scales.channel_stride;
    scales_.for_each(keys, [&](int key, const std::byte* row) TREADLE_INLINE_LAMBDA {
      const auto* scale = reinterpret_cast<const Float16*>(row);
      for (int at = key; at < count; at += tile, scale += stride) halves[at] = *scale;
    });
    for (int at = 0; at < count; at += lanes) store(floats + at, load(&halves[at]) * unit);
  }

  // Copies rows as floats, each followed by zeros up to a whole vector.
  void stage(KeyRange keys, float* floats, int64_t stride) const {
    if (*storage_) return stage_codes(keys, floats, stride);
    with_element(dtype_, [&, step = channel_stride_, channels = channels_]<class Element>(Element) {
      rows_.for_each(keys, [&](int key, const std::byte* row) TREADLE_INLINE_LAMBDA {
        widen_row(reinterpret_cast<const Element*>(row), step, channels, floats + key * stride,
                  [](Vec v) { return v; });
      });
    });
  }

  TREADLE_INLINE void prefetch(int key) const {
    if (channel_stride_ == 1) prefetch_row(rows_[key], bytes_);
    if (storage_->has_groups) __builtin_prefetch(scales_[key], 0, 2);
  }

  TREADLE_INLINE void prefetch_scales(KeyRange keys) const {
    if (!storage_->has_groups || keys.empty()) return;
    scales_.for_each(keys, [](int, const std::byte* row)
                               TREADLE_INLINE_LAMBDA { __builtin_prefetch(row, 0, 2); });
  }

 private:
  static constexpr size_t most_groups = max_head_dim / cache_group;

  void stage_codes(KeyRange keys, float* floats, int64_t stride) const {
    constexpr int tile = 16;
    std::array<float, most_groups * tile> scales;
    std::array<uint8_t, max_head_dim> gathered;
    for (int first = keys.begin; first < keys.end; first += tile, floats += tile * stride) {
      const KeyRange some{first, std::min(first + tile, keys.end)};
      read_scales<tile>(some, scales.data());
      with_format(format(), [&, channels = channels_](auto format) {
        rows_.for_each(some, [&](int key, const std::byte* row) TREADLE_INLINE_LAMBDA {
          const auto* codes = reinterpret_cast<const uint8_t*>(row);
          if (channel_stride_ != 1) {
            for (int at = 0; at < bytes_; ++at) gathered[at] = codes[at * channel_stride_];
            codes = gathered.data();
          }
          for (int at = 0; at < channels; at += lanes) {
            store(floats + key * stride + at,
                  decode<format>(codes + bytes_before(format, at),
                                 scales[at / cache_group * tile + key]));
          }
        });
      });
    }
  }

  const Quantization* storage_;
  HeadRows rows_;
  HeadRows scales_;
  int64_t channel_stride_;
  DType dtype_;
  int channels_;
  int bytes_;  // of a dense row
};

}  // namespace treadle::attention::TREADLE_ISA
