// How `cuda_tiled` fills its float32 tiles of shared memory: from plain rows, or from a cache that
// is paged, quantized or both.
#pragma once

#include <cstdint>

#include "attention/cuda/slots.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace treadle::attention::tiled {

constexpr int side = 64;  // of a tile: in queries, keys or channels

// A thread holds `patch` x `patch` of a product, so `team` neighbouring threads share their rows.
constexpr int patch = 4;
constexpr int team = side / patch;
constexpr int threads = team * team;

// Four neighbouring floats, which one instruction reads from shared memory.
struct alignas(16) Quad {
  float at[patch];
};

// A spare quad moves each row four banks on from the one before.
using Tile = Quad[side][team + 1];

__device__ inline float& element(Tile& tile, int row, int column) {
  return tile[row][column / patch].at[column % patch];
}

// A thread fills one column of a tile, in every `rows_per_pass`th row.
constexpr int rows_per_pass = threads / side;
constexpr int passes = side / rows_per_pass;

__device__ inline int filled_column() { return static_cast<int>(threadIdx.x % side); }
__device__ inline int filled_row(int pass) {
  return static_cast<int>(threadIdx.x / side) + pass * rows_per_pass;
}

// Some rows of one head of q, k or v.
template <class Element>
struct Source {
  const View& view;
  const Element* data;
  int rows;
  int channels;

  // Fills a tile, with zeros beyond the last row and channel. Starts every load before using any.
  __device__ void copy(Tile& tile, int first_row, int first_channel) const {
    const int row = first_row + filled_row(0);
    const int channel = first_channel + filled_column();
    const int rows_left = channel < channels ? rows - row : 0;
    const Element* next = data + row * view.row_stride + channel * view.channel_stride;
    Element loaded[passes]{};
#pragma unroll
    for (int pass = 0; pass < passes; ++pass, next += rows_per_pass * view.row_stride) {
      if (pass * rows_per_pass < rows_left) loaded[pass] = *next;
    }
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      element(tile, filled_row(pass), filled_column()) = static_cast<float>(loaded[pass]);
    }
  }
};

// Where a key lies on the first two axes of k and v.
struct alignas(8) KeyPlace {
  int batch;  // negative for a key that must not be read
  int row;
};

using KeyPlaces = KeyPlace[side];

// Finds a tile of a sequence's keys, of which those from `end` on are not read.
__device__ inline void find_keys(KeyPlaces& places, const PageTable& table, const QueryTile& tile,
                                 int first_key, int end, Fault* fault) {
  if (threadIdx.x >= side) return;
  const int key = first_key + static_cast<int>(threadIdx.x);
  KeyPlace place{key < end ? tile.batch : -1, tile.keys.first + key};
  if (table && key < end) {
    place = {table.page(tile.batch, key / table.page_size), key % table.page_size};
    if (!table.holds(place.batch)) {
      *fault = Fault::bad_pages;
      place.batch = -1;
    }
  }
  places[threadIdx.x] = place;
}

// H x / sqrt(32), for a group whose channels lie in the lanes of a warp.
__device__ inline float rotate_group(float x) {
  static_assert(cache_group == cuda::warp_size);
#pragma unroll
  for (int distance = 1; distance < cache_group; distance *= 2) {
    const float partner = __shfl_xor_sync(cuda::all_lanes, x, distance);
    x = (threadIdx.x & distance) != 0 ? partner - x : partner + x;
  }
  return x * rotation_norm;
}

// One head of k or v, at the places that `find_keys` gave.
template <class Element>
struct CacheSource {
  const View& view;
  const Quantization& storage;
  const KeyPlaces& places;
  int head;
  int channels;

  // Fills a tile with what the cache stands for, so no later step knows of its format or rotation.
  __device__ void copy(Tile& tile, int /*first_row*/, int first_channel) const {
    const int channel = first_channel + filled_column();
#pragma unroll 4
    for (int pass = 0; pass < passes; ++pass) {
      const KeyPlace place = places[filled_row(pass)];
      const float value = place.batch >= 0 && channel < channels ? read(place, channel) : 0;
      element(tile, filled_row(pass), filled_column()) =
          storage.rotated ? rotate_group(value) : value;
    }
  }

  __device__ float read(KeyPlace place, int channel) const {
    if (!storage) {
      const Element* row = view.at<Element>(place.batch, place.row, head);
      return static_cast<float>(row[channel * view.channel_stride]);
    }
    const uint8_t* row = view.at<uint8_t>(place.batch, place.row, head);
    const float code = read_code(storage.format, row, view.channel_stride, channel);
    if (!storage.has_groups) return code * *storage.tensor_scale;
    const auto* scales = storage.scales.at<cuda::Float16>(place.batch, place.row, head);
    return code * static_cast<float>(scales[channel / cache_group * storage.scales.channel_stride]);
  }
};

}  // namespace treadle::attention::tiled
