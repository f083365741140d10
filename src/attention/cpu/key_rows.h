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

// Where a key lies on the first two axes of k and v.
struct KeyPlace {
  int batch;
  int row;
};

// The places of one sequence's keys. Only those that some query sees may be asked for.
class KeyPlaces {
 public:
  KeyPlaces(const PageTable& table, int sequence, int first_row)
      : table_(table), sequence_(sequence), first_row_(first_row) {}

  KeyPlace operator[](int key) const {
    if (!table_) return {sequence_, first_row_ + key};
    return {table_.page(sequence_, key / table_.page_size), key % table_.page_size};
  }

  // The same for a range, with one division.
  void find(KeyRange keys, KeyPlace* places) const {
    if (!table_) {
      for (int key = keys.begin; key < keys.end; ++key) *places++ = {sequence_, first_row_ + key};
      return;
    }
    int entry = keys.begin / table_.page_size;
    int row = keys.begin % table_.page_size;
    for (int key = keys.begin; key < keys.end; ++key) {
      *places++ = {table_.page(sequence_, entry), row};
      if (++row == table_.page_size) {
        row = 0;
        ++entry;
      }
    }
  }

 private:
  PageTable table_;
  int sequence_;
  int first_row_;
};

// The rows of one head of a tensor.
struct HeadRows {
  const std::byte* first;
  int64_t batch_bytes;  // from one to the next, as is row_bytes
  int64_t row_bytes;
  int64_t channel_stride;

  HeadRows(const View& view, int element_bytes, int head)
      : first(static_cast<const std::byte*>(view.data) + view.index(0, 0, head) * element_bytes),
        batch_bytes(view.batch_stride * element_bytes),
        row_bytes(view.row_stride * element_bytes),
        channel_stride(view.channel_stride) {}

  const std::byte* operator[](KeyPlace place) const {
    return first + place.batch * batch_bytes + place.row * row_bytes;
  }
};

// The keys, or the values, of one head.
class KeyRows {
 public:
  KeyRows(const View& view, const Quantization& storage, DType dtype, int head, int channels)
      : rows_(view, storage ? 1 : size_of(dtype), head),
        scales_(storage.scales, sizeof(Float16), head),
        tensor_scale_(storage.tensor_scale),
        format_(storage.format),
        dtype_(dtype),
        channels_(channels),
        bytes_(storage ? channels * bits_of(storage.format) / 8 : channels * size_of(dtype)) {}

  int channels() const { return channels_; }

  // Whether its rows are whole vectors of the problem's dtype, which `load` can read as they lie.
  bool is_loadable() const {
    return format_ == CacheFormat::plain && rows_.channel_stride == 1 && channels_ % lanes == 0;
  }

  const std::byte* operator[](KeyPlace place) const { return rows_[place]; }

  // Copies `count` rows as floats, each followed by zeros up to a whole vector. Rotated groups stay
  // rotated. With each row it prefetches one of the `ahead` that follow them in `places`.
  void stage(const KeyPlace* places, int count, int ahead, float* floats, int64_t stride) const {
    const KeyRows self = *this;  // which no store to `floats` can change
    const auto for_each_row = [&](const auto& convert) TREADLE_INLINE_LAMBDA {
      for (int key = 0; key < count; ++key) {
        if (key < ahead) self.prefetch(places[count + key]);
        convert(places[key], floats + key * stride);
      }
    };
    const auto decode_rows = [&]<CacheFormat format>() {
      for_each_row([&](KeyPlace place, float* row)
                       TREADLE_INLINE_LAMBDA { self.decode_row<format>(place, row); });
    };
    if (format_ == CacheFormat::int8) return decode_rows.operator()<CacheFormat::int8>();
    if (format_ == CacheFormat::int4) return decode_rows.operator()<CacheFormat::int4>();
    if (format_ == CacheFormat::fp8) return decode_rows.operator()<CacheFormat::fp8>();
    with_element(dtype_, [&]<class Element>(Element) {
      for_each_row([&](KeyPlace place, float* row) TREADLE_INLINE_LAMBDA {
        widen_row(reinterpret_cast<const Element*>(self[place]), self.rows_.channel_stride,
                  self.channels_, row, [](Vec v) { return v; });
      });
    });
  }

  TREADLE_INLINE void prefetch(KeyPlace place) const {
    if (rows_.channel_stride == 1) prefetch_row(rows_[place], bytes_);
    if (has_groups()) __builtin_prefetch(scales_[place], 0, 2);
  }

 private:
  bool has_groups() const { return format_ != CacheFormat::plain && tensor_scale_ == nullptr; }

  template <CacheFormat format>
  TREADLE_INLINE void decode_row(KeyPlace place, float* floats) const {
    const auto* bytes = reinterpret_cast<const uint8_t*>(rows_[place]);
    std::array<uint8_t, max_head_dim> gathered;
    if (rows_.channel_stride != 1) {
      for (int at = 0; at < bytes_; ++at) gathered[at] = bytes[at * rows_.channel_stride];
      bytes = gathered.data();
    }
    const auto* scales = reinterpret_cast<const uint16_t*>(scales_[place]);
    for (int64_t group = 0; group < channels_ / cache_group; ++group) {
      const Vec scale = tensor_scale_ != nullptr
                            ? splat(*tensor_scale_)
                            : widen<Float16>(Halves{} + scales[group * scales_.channel_stride]);
      unroll<vectors_per_group>([&](auto v) TREADLE_INLINE_LAMBDA {
        const int64_t channel = group * cache_group + v * lanes;
        store(floats + channel, decode<format>(bytes + channel / 2 * (bits_of(format) / 4), scale));
      });
    }
  }

  HeadRows rows_;
  HeadRows scales_;
  const float* tensor_scale_;
  CacheFormat format_;
  DType dtype_;
  int channels_;
  int bytes_;  // of a dense row
};

}  // namespace treadle::attention::TREADLE_ISA
