// A valid attention call, as its kernels see it. Plain data, which GPU kernels take by value.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/band.h"
#include "attention/score.h"
#include "core/dtype.h"
#include "core/fault.h"
#include "core/integer.h"
#include "core/quantized.h"

namespace treadle::attention {

inline constexpr int max_head_dim = 512;

// [batch, row, head, channel], with strides in elements. An axis of size 1 has stride 0, and so has
// the batch axis of a packed tensor.
struct View {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int64_t channel_stride = 0;

  TREADLE_HOST_DEVICE constexpr int64_t index(int64_t batch, int64_t row, int64_t head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }

  template <class Element>
  TREADLE_HOST_DEVICE Element* at(int64_t batch, int64_t row, int64_t head) const {
    return static_cast<Element*>(data) + index(batch, row, head);
  }
};

// The rows [first, first + count) of a tensor.
struct Rows {
  int first = 0;
  int count = 0;

  TREADLE_HOST_DEVICE constexpr bool holds(int rows) const { return rows >= 0 && rows <= count; }
};

// Where each sequence lies along a tensor's row axis.
struct RowLayout {
  int rows = 0;                      // the size of that axis
  const int32_t* offsets = nullptr;  // a packed batch's, on the device
  int64_t offset_stride = 0;

  TREADLE_HOST_DEVICE constexpr int offset(int index) const {
    return offsets[index * offset_stride];
  }

  TREADLE_HOST_DEVICE constexpr bool is_valid(int sequence) const {
    if (offsets == nullptr) return true;
    return 0 <= offset(sequence) && offset(sequence) <= offset(sequence + 1) &&
           offset(sequence + 1) <= rows;
  }

  // A sequence with bad offsets is empty, so that it causes no access.
  TREADLE_HOST_DEVICE constexpr Rows of(int sequence) const {
    if (offsets == nullptr) return {0, rows};
    if (!is_valid(sequence)) return {};
    return {offset(sequence), offset(sequence + 1) - offset(sequence)};
  }

  // A packed batch's rows before its first offset, or else those after its last.
  TREADLE_HOST_DEVICE constexpr Rows unclaimed(bool before, int batch) const {
    const int given = offset(before ? 0 : batch);
    const int edge = given < 0 ? 0 : given > rows ? rows : given;
    return {before ? 0 : edge, before ? edge : rows - edge};
  }
};

// An optional int32 for each sequence, on the device.
struct PerSequence {
  const int32_t* data = nullptr;
  int64_t stride = 0;
  bool given = false;

  TREADLE_HOST_DEVICE explicit constexpr operator bool() const { return given; }

  TREADLE_HOST_DEVICE constexpr int at(int sequence, int otherwise) const {
    return given ? data[sequence * stride] : otherwise;
  }
};

// With a page table, the batch axis of k and v counts pages, and their row axis the rows of one.
struct PageTable {
  const int32_t* data = nullptr;  // [sequence, entry], on the device
  int64_t batch_stride = 0;
  int64_t entry_stride = 0;
  int page_size = 0;  // 0 if there is no table
  int pages = 0;

  TREADLE_HOST_DEVICE explicit constexpr operator bool() const { return page_size != 0; }

  // Only entries that hold a key within some query's band may be read.
  TREADLE_HOST_DEVICE constexpr int page(int sequence, int entry) const {
    return data[sequence * batch_stride + entry * entry_stride];
  }

  // A GPU kernel must flag any other as `Fault::bad_pages`, and read nothing from it.
  TREADLE_HOST_DEVICE constexpr bool holds(int page) const { return page >= 0 && page < pages; }
};

// How k or v is stored. If it is quantized, its view counts bytes, its head size is a multiple of
// `cache_group`, and it has one of the two kinds of scale.
struct Quantization {
  CacheFormat format = CacheFormat::plain;
  bool rotated = false;
  bool has_groups = false;
  View scales;                          // float16, with a channel for each group
  const float* tensor_scale = nullptr;  // on the device

  TREADLE_HOST_DEVICE explicit constexpr operator bool() const {
    return format != CacheFormat::plain;
  }
};

// One sequence of a dense, padded or packed batch. Its number also indexes the tensors' batch axis.
struct Sequence {
  Rows queries;
  Rows keys;
  Band band;                  // counts from the first of `queries` and of `keys`
  int diagonal = 0;           // the key on which query 0 lies, for ALiBi
  int padding = 0;            // rows of `out` that follow `queries` and belong to no sequence
  Fault fault = Fault::none;  // a GPU kernel must flag it; the sequence then has no rows
};

// Kernels write every row of `out` and `lse`. A row that sees no key gets 0, and its sink or -inf.
// A row of no sequence (padding, or before the first offset or after the last) gets 0 and -inf.
struct Problem {
  DType dtype = DType::float32;
  View q, k, v, out;
  View lse;  // float32, without channels; null data if it is not wanted
  RowLayout queries, keys;
  bool packed = false;
  int batch = 0;  // sequences; a packed batch may have rows and no sequence
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;   // of q and k, from 1
  int value_dim = 0;  // of v and out, from 1
  float scale = 1;    // finite, of any sign, or zero
  Masking masking;
  PerSequence q_lengths, kv_lengths, kv_starts;
  ScoreOptions scores;
  ScoreView sinks;  // [sequence, head]: one more score in each row's sum, which may be -inf
  DType out_dtype = dtype;
  PageTable
      page_table;  // with one, `keys` has no offsets, and as many rows as a table's row covers
  Quantization k_storage, v_storage;
  int splits = 0;  // into how many pieces a GPU may cut a sequence's keys; 0 leaves it open
  bool batch_invariant = false;

  TREADLE_HOST_DEVICE constexpr Sequence sequence(int index) const {
    Sequence sequence;
    const Rows query_rows = queries.of(index);
    const Rows key_rows = keys.of(index);
    const int query_count = q_lengths.at(index, query_rows.count);
    const int key_count = kv_lengths.at(index, key_rows.count);
    const int start = kv_starts.at(index, 0);
    if (!queries.is_valid(index) || !keys.is_valid(index)) {
      sequence.fault = Fault::bad_offsets;
    } else if (!query_rows.holds(query_count) || !key_rows.holds(key_count) ||
               !key_rows.holds(start)) {
      sequence.fault = Fault::bad_lengths;
    } else if (query_count > scores.most_queries || key_count > scores.most_keys) {
      sequence.fault = Fault::short_mask;
    } else {
      sequence.queries.count = query_count;
      sequence.keys.count = key_count;
      sequence.band = Band::of(masking, query_count, key_count, start);
      sequence.diagonal = masking.diagonal(query_count, key_count);
    }
    sequence.queries.first = query_rows.first;
    sequence.keys.first = key_rows.first;
    sequence.padding = query_rows.count - sequence.queries.count;
    return sequence;
  }

  // Whether the sequences' lengths lie on the device.
  TREADLE_HOST_DEVICE constexpr bool has_lengths() const {
    return packed || q_lengths || kv_lengths || kv_starts;
  }

  // A packed batch's queries before its first offset, or else those after its last.
  TREADLE_HOST_DEVICE constexpr Rows unclaimed_rows(bool before) const {
    return queries.unclaimed(before, batch);
  }

  TREADLE_HOST_DEVICE float sink(int sequence, int head) const {
    return sinks ? sinks.value(sinks.index(sequence, head)) : -INFINITY;
  }

  TREADLE_HOST_DEVICE constexpr int group_size() const { return heads / kv_heads; }

  constexpr bool empty() const {
    return queries.rows == 0 || heads == 0 || (batch == 0 && !packed);
  }
};

}  // namespace treadle::attention
