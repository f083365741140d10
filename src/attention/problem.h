// A valid attention call, as its kernels see it. Plain data, which GPU kernels take by value.
#pragma once

#include <cstdint>

#include "attention/band.h"
#include "core/dtype.h"
#include "core/integer.h"

namespace treadle::attention {

inline constexpr int max_head_dim = 512;

// Rows (of a sequence, or of a whole packed batch), sequences and heads each stay below this, so a
// sum of two is an int. Memory offsets are 64-bit.
inline constexpr int max_count = (1 << 30) - (1 << 16);

// [batch, row, head, channel], with strides in elements. An axis of size 1 has stride 0, and so has
// the batch axis of a packed tensor.
struct View {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int64_t channel_stride = 0;

  template <class Element>
  TREADLE_HOST_DEVICE Element* at(int64_t batch, int64_t row, int64_t head) const {
    return static_cast<Element*>(data) + batch * batch_stride + row * row_stride +
           head * head_stride;
  }
};

// The rows [first, first + count) of a tensor.
struct Rows {
  int first = 0;
  int count = 0;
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
};

// Kernels write every row of `out` and `lse`. A row that sees no key, or that lies before the first
// offset or after the last, gets 0 and -inf.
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
  Masking masking = Masking::none;

  TREADLE_HOST_DEVICE constexpr int group_size() const { return heads / kv_heads; }

  constexpr bool empty() const {
    return queries.rows == 0 || heads == 0 || (batch == 0 && !packed);
  }
};

}  // namespace treadle::attention
