// Matrices whose rows lie along the lanes, a few vectors to a panel, and the product on them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integer.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace treadle::attention::TREADLE_ISA {

using namespace cpu;

// A block of results, `strip` keys or channels by one panel of rows, takes 3/4 of the registers.
inline constexpr int panel_vectors = 3;
inline constexpr int panel_rows = panel_vectors * lanes;
inline constexpr int strip = registers / 4;

// Calls `finish(i, v, sum over step of scalars[i * across + step * along] * panel[step][v])`, for
// each i below `height`.
template <int vectors, int height = strip, class Finish>
TREADLE_INLINE void multiply_strip(const float* scalars, int64_t across, int64_t along,
                                   const Vec* panel, int64_t steps, const Finish& finish) {
  Vec sums[height][vectors] = {};
  const Vec* const end = panel + steps * vectors;
  do {
    Vec rows[vectors];
    unroll<vectors>([&](auto v) TREADLE_INLINE_LAMBDA { rows[v] = panel[v]; });
    unroll<height>([&](auto i) TREADLE_INLINE_LAMBDA {
      const Vec scalar = splat(scalars[i * across]);
      unroll<vectors>([&](auto v)
                          TREADLE_INLINE_LAMBDA { sums[i][v] = fma(scalar, rows[v], sums[i][v]); });
    });
    scalars += along;
    panel += vectors;
  } while (panel != end);
  unroll<height * vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
    finish(at / vectors, at % vectors, sums[at / vectors][at % vectors]);
  });
}

// An odd number of cache lines, so that a column of staged values spreads over all of L1's sets.
inline int64_t padded(int64_t floats) {
  constexpr int64_t line = cache_line_bytes / sizeof(float);
  return (ceil_div(floats, line) | 1) * line;
}

// Working memory laid out as [panel][channel][vector of the panel].
class Panels {
 public:
  // `channels` is a multiple of `lanes`.
  Panels(int vectors, int64_t channels)
      : vectors_(vectors), channels_(channels), memory_(vectors * channels) {}

  // In vectors, of the panel that holds this one. Only the last may be narrow.
  int64_t width(int vector) const {
    return std::min(panel_vectors, vectors_ - vector / panel_vectors * panel_vectors);
  }

  // A vector's first channel.
  Vec* column(int vector) const {
    const int within = vector % panel_vectors;
    return memory_.data() + (vector - within) * channels_ + within;
  }

  void clear() const { std::fill_n(memory_.data(), vectors_ * channels_, Vec{}); }

  // Both transpose a vector's rows, which lie `stride` floats apart in `rows`.
  void read(int vector, const float* rows, int64_t stride) const {
    Vec* const first = column(vector);
    const int64_t step = width(vector);
    for (int channel = 0; channel < channels_; channel += lanes) {
      Vec block[lanes];
      unroll<lanes>([&](auto i)
                        TREADLE_INLINE_LAMBDA { block[i] = load(rows + i * stride + channel); });
      transpose(block);
      unroll<lanes>([&](auto i) TREADLE_INLINE_LAMBDA { first[(channel + i) * step] = block[i]; });
    }
  }

  void write(int vector, float* rows, int64_t stride) const {
    const Vec* const first = column(vector);
    const int64_t step = width(vector);
    for (int channel = 0; channel < channels_; channel += lanes) {
      Vec block[lanes];
      unroll<lanes>([&](auto i) TREADLE_INLINE_LAMBDA { block[i] = first[(channel + i) * step]; });
      transpose(block);
      unroll<lanes>([&](auto i)
                        TREADLE_INLINE_LAMBDA { store(rows + i * stride + channel, block[i]); });
    }
  }

 private:
  int vectors_;
  int64_t channels_;
  Scratch<Vec> memory_;
};

}  // namespace treadle::attention::TREADLE_ISA
