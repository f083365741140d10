// The formats of a quantized cache, which attention reads and cache_append writes.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/integer.h"

namespace treadle {

// A channel is its code times the scale of its group.
enum class CacheFormat : uint8_t {
  plain,  // not quantized
  int8,   // byte c is channel c, in two's complement
  int4,   // byte c / 2 holds an even channel in its low bits; the code is the nibble less 8
  fp8,    // byte c is channel c, in e4m3: no infinities, and 0x7f and 0xff are NaN
};

// Neighbouring channels that share a float16 scale. In a rotated cache each group x is stored as
// H x / sqrt(32), with H[i, j] = (-1)^popcount(i & j), which is its own inverse.
inline constexpr int cache_group = 32;
inline constexpr float rotation_norm = 0.17677669529663687F;  // 1 / sqrt(32)

// The bits of one channel, in a cache whose plain form has 16.
TREADLE_HOST_DEVICE constexpr int bits_of(CacheFormat format) {
  if (format == CacheFormat::plain) return 16;
  return format == CacheFormat::int4 ? 4 : 8;
}

TREADLE_HOST_DEVICE float decode_e4m3(uint8_t byte) {
  const unsigned magnitude = byte & 0x7fU;
  const auto half =
      static_cast<uint16_t>((byte & 0x80U) << 8 | (magnitude == 0x7f ? 0x7fff : magnitude << 7));
  return 256 * read_float(&half, DType::float16, 0);
}

// The code of one channel of a row whose bytes lie `stride` apart.
TREADLE_HOST_DEVICE float read_code(CacheFormat format, const uint8_t* row, int64_t stride,
                                    int channel) {
  if (format == CacheFormat::int4) {
    return static_cast<float>((row[channel / 2 * stride] >> channel % 2 * 4 & 15) - 8);
  }
  const uint8_t byte = row[channel * stride];
  return format == CacheFormat::fp8 ? decode_e4m3(byte) : static_cast<int8_t>(byte);
}

}  // namespace treadle
