// What the decoding kernels accept and need, decided on the host.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "attention/decode/even_cuts.h"
#include "core/device.h"

namespace treadle::attention::decode {

inline constexpr int warps = 4;
inline constexpr int threads = 32 * warps;
inline constexpr int step_keys = 16;  // that a warp takes at once
inline constexpr int narrow_rows = 8;
inline constexpr int wide_stages = 3;
inline constexpr uint32_t largest_stage_bytes = 32 << 10;
inline constexpr int shared_overhead = 2 << 10;  // the system's, and a block's own variables

// Up to this many keys, the second launch costs more than splitting them gains.
inline constexpr int few_keys = 128;

// Everything else follows from the largest head size that a kernel serves.
struct Shape {
  int head_dim;

  // Three stages of 16-bit keys and values must fit the 99 KB of Ada.
  TREADLE_HOST_DEVICE constexpr int key_rows() const { return head_dim <= 128 ? 64 : 32; }
  TREADLE_HOST_DEVICE constexpr int groups() const { return head_dim / cache_group; }

  // As registers allow. Code for Ampere needs more of them.
  TREADLE_HOST_DEVICE constexpr int most_blocks_per_sm(int code_version) const {
    return head_dim <= (code_version >= 90 ? 128 : 64) ? 3 : 2;
  }

  // A narrow strip's warp reads only the rows that it has copied.
  TREADLE_HOST_DEVICE constexpr bool has_narrow_strips() const {
    return key_rows() == warps * step_keys;
  }

  // The floats between the rows of results that warps exchange, with a spare chunk against bank
  // conflicts. It holds the row's maximum and sum.
  TREADLE_HOST_DEVICE constexpr int result_pitch() const { return head_dim + 4; }
};

enum class Encoding : uint8_t { float16, bfloat16, int8, int4, fp8 };

TREADLE_HOST_DEVICE constexpr int bits_of(Encoding encoding) {
  if (encoding <= Encoding::bfloat16) return 16;
  return encoding == Encoding::int4 ? 4 : 8;
}

// Smaller stages pass sooner, so more must be in flight.
TREADLE_HOST_DEVICE constexpr int narrow_stages(Encoding encoding) {
  return bits_of(encoding) == 16 ? 3 : bits_of(encoding) == 8 ? 4 : 6;
}

// Where a tile's keys (0) and values (1) lie in a stage of shared memory.
struct StageLayout {
  TREADLE_HOST_DEVICE static constexpr StageLayout of(Shape shape, Encoding keys, Encoding values) {
    StageLayout layout;
    for (int side = 0; side < 2; ++side) {
      const int bits = bits_of(side == 0 ? keys : values);
      layout.codes[side] = layout.bytes;
      layout.scales[side] = layout.bytes + shape.key_rows() * shape.head_dim * bits / 8;
      layout.bytes = layout.scales[side] + (bits < 16 ? 2 * shape.key_rows() * shape.groups() : 0);
    }
    return layout;
  }

  std::array<uint32_t, 2> codes{};
  std::array<uint32_t, 2> scales{};
  uint32_t bytes = 0;
};

// The keys or the values.
struct Side {
  View bytes;  // with strides in bytes
  Quantization storage;
  Encoding encoding = Encoding::float16;
  int chunks = 0;  // of 16 bytes, in a row
  int groups = 0;
};

// How a call is laid out on a GPU.
struct Plan {
  Plan(const Problem& problem, const Device& device, Shape shape, int most_queries);

  std::array<Side, 2> sides;
  StageLayout stage;
  bool has_options;  // that act on scores
  bool is_plain;     // has none, and one encoding
  uint32_t shared_bytes = 0;
  Crew crew;
  EvenCuts even_cuts;  // in place of the stretches, if it is not empty
  int blocks = 0;
  int seams = 0;
  int seam_blocks = 1;           // of the merging kernel, for each
  bool scales_in_words = false;  // aligned pairs on both sides, which can be copied asynchronously
  bool out_in_fours = false;     // four channels of `out` can be stored at once

  // How a step moves a key through the page table. Without one, a sequence is one endless page.
  unsigned page_size = std::numeric_limits<int>::max();
  unsigned pages = std::numeric_limits<unsigned>::max();
  unsigned step_entries = 0;
  unsigned step_rows = 0;
};

// The workspace: a seam for each block, then the rows of parts, each `value_dim` sums followed by a
// chunk that holds their maximum and sum.
struct Parts {
  TREADLE_HOST_DEVICE static constexpr int pitch(int value_dim) { return value_dim + 4; }
  static size_t seam_bytes(const Device& device);
  static size_t bytes(const Problem& problem, const Device& device, Shape shape);

  Seam* seams;
  float* rows;
};

// Why the kernel of this shape cannot serve the problem, or null if it can.
const char* refuse(const Problem& problem, const Device& device, Shape shape);

// Whether the call is mostly decoding, or has something that only these kernels serve fast.
bool suits(const Problem& problem);

}  // namespace treadle::attention::decode
