// What the decoding kernels accept and need, decided on the host.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "attention/decode/division.h"
#include "core/device.h"

namespace treadle::attention::decode {

inline constexpr int warps = 4;
inline constexpr int threads = 32 * warps;
inline constexpr int stages = 3;

// Up to this many keys, the second launch costs more than splitting them gains.
inline constexpr int few_keys = 128;

// Everything else follows from the largest head size that a kernel serves.
struct Shape {
  int head_dim;

  // Three stages of 16-bit keys and values must fit the 99 KB of Ada.
  TREADLE_HOST_DEVICE constexpr int key_rows() const { return head_dim <= 128 ? 64 : 32; }
  TREADLE_HOST_DEVICE constexpr int groups() const { return head_dim / cache_group; }
  TREADLE_HOST_DEVICE constexpr int most_blocks_per_sm() const { return head_dim <= 128 ? 3 : 2; }

  // The floats between the rows of results that warps exchange, with a spare chunk against bank
  // conflicts. It holds the row's maximum and sum.
  TREADLE_HOST_DEVICE constexpr int result_pitch() const { return head_dim + 4; }
};

enum class Encoding : uint8_t { float16, bfloat16, int8, int4, fp8 };

TREADLE_HOST_DEVICE constexpr int bits_of(Encoding encoding) {
  if (encoding <= Encoding::bfloat16) return 16;
  return encoding == Encoding::int4 ? 4 : 8;
}

// The keys or the values.
struct Side {
  View bytes;  // with strides in bytes
  Quantization storage;
  Encoding encoding = Encoding::float16;
  int chunks = 0;  // of 16 bytes, in a row
  int groups = 0;
  bool scales_in_words = false;  // aligned pairs, which can be copied asynchronously
  uint32_t tile_offset = 0;      // in a stage of shared memory
  uint32_t scale_offset = 0;
};

// How a call is laid out on a GPU.
struct Plan {
  Plan(const Problem& problem, const Device& device, Shape shape);

  std::array<Side, 2> sides;
  uint32_t stage_bytes = 0;
  uint32_t shared_bytes = 0;
  Crew crew;
  bool out_in_fours = false;  // four channels of `out` can be stored at once

  // How a step moves a key through the page table. Without one, a sequence is one endless page.
  int page_size = std::numeric_limits<int>::max();
  unsigned pages = std::numeric_limits<unsigned>::max();
  int step_entries = 0;
  int step_rows = 0;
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
