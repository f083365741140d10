// A valid call of `cache_append`: each token's keys and values, and the slot that they go to.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/angles.h"
#include "core/dtype.h"
#include "core/quantized.h"

namespace treadle::cache {

// A token in its batch, or a slot in its page.
struct Place {
  int64_t outer = 0;
  int64_t row = 0;
};

// The strides of the two axes that a `Place` indexes, in elements.
struct Strides {
  int64_t outer = 0;
  int64_t row = 0;

  TREADLE_HOST_DEVICE int64_t offset(Place place) const {
    return place.outer * outer + place.row * row;
  }
};

// [batch or page, row, head, channel]
struct View {
  std::byte* data = nullptr;
  Strides rows;
  int64_t head_stride = 0;
  int64_t channel_stride = 0;

  TREADLE_HOST_DEVICE int64_t offset(Place place, int64_t head, int64_t channel = 0) const {
    return rows.offset(place) + head * head_stride + channel * channel_stride;
  }
};

// q, k or v.
struct Heads {
  View view;
  int64_t count = 0;
  int64_t channels = 0;
  int64_t pairs = 0;  // how many pairs of channels the rotary embedding turns
};

// A cache. If it is quantized, `values` counts bytes and it has one of the two kinds of scale.
struct Destination {
  CacheFormat format = CacheFormat::plain;
  bool rotated = false;
  bool has_groups = false;
  View values;
  View scales;                          // float16, with a channel for each group
  const float* tensor_scale = nullptr;  // on the device
};

struct Slots {
  const std::byte* data = nullptr;  // on the device; GPU kernels check them against `capacity`
  DType dtype = DType::int32;
  Strides strides;
  int64_t page_size = 0;
  int64_t capacity = 0;

  TREADLE_HOST_DEVICE int64_t of(Place token) const {
    const int64_t offset = strides.offset(token);
    if (dtype == DType::int64) return reinterpret_cast<const int64_t*>(data)[offset];
    return reinterpret_cast<const int32_t*>(data)[offset];
  }
};

struct Problem {
  DType dtype = DType::float32;
  int64_t batch = 0;
  int64_t length = 0;  // tokens in each of the batch
  Heads q, k, v;       // q has no heads if it is absent
  Destination k_cache, v_cache;
  Slots slots;
  bool interleaved = false;
  Angles angles;
  Strides position_strides;

  int64_t tokens() const { return batch * length; }
  int64_t token_elements() const {
    return 2 * q.count * q.pairs + k.count * k.channels + v.count * v.channels;
  }
  bool empty() const { return tokens() == 0 || token_elements() == 0; }

  TREADLE_HOST_DEVICE int64_t position(Place token) const {
    return angles.position(position_strides.offset(token));
  }
};

}  // namespace treadle::cache
