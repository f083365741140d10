// How a lane finds its eight consecutive states of a tile, in few instructions.
#pragma once

#include <array>
#include <cstdint>

#include "quantized/exl3.h"

namespace treadle::quantized::trellis {

inline constexpr int lane_states = 8;
inline constexpr int run_tiles = exl3::rotation / exl3::tile_side;  // along one rotation
inline constexpr int chunk_bytes = 16;                              // a tile is `half_bits` of them
inline constexpr int four_bits = 8;                                 // as `half_bits`

// A state is one half of a word.
struct Half {
  uint32_t word;
  bool is_upper;
};

using States = std::array<Half, lane_states>;

// The low word of (high, low) >> shift, for shifts of 0 to 32.
TREADLE_HOST_DEVICE uint32_t funnel(uint32_t high, uint32_t low, uint32_t shift) {
#ifdef __CUDA_ARCH__
  return __funnelshift_rc(low, high, shift);
#else
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> shift);
#endif
}

// In both readers, `word_at(offset)` gives the tile's word at that many bytes, and `pitch` is room
// enough for a tile.

// Serves every rate. The eight states span at most 72 bits of three words.
class AnyRate {
 public:
  static constexpr int pitch = exl3::tile_bytes(16);

  TREADLE_HOST_DEVICE AnyRate(int half_bits, int lane) : half_bits_(half_bits) {
    const exl3::Window last = exl3::window(half_bits, lane_states * lane + lane_states - 1);
    const int earliest = (last.high == 0 ? exl3::tile_words(half_bits) : last.high) - 1;
    offsets_ = {4U * earliest, 4U * last.high, 4U * last.low};
    shift_ = last.shift;
  }

  template <class WordAt>
  TREADLE_HOST_DEVICE States read(const WordAt& word_at) const {
    const uint32_t words[] = {word_at(offsets_[0]), word_at(offsets_[1]), word_at(offsets_[2])};

    // The 64 bits that end with state 7, and those that end with state 3.
    const uint32_t late_low = funnel(words[1], words[2], shift_);
    const uint32_t late_high = funnel(words[0], words[1], shift_);
    const uint32_t early_low = funnel(late_high, late_low, 2 * half_bits_);
    const uint32_t early_high = funnel(funnel(0, words[0], shift_), late_high, 2 * half_bits_);

    const uint32_t odd_step = (half_bits_ + 1) / 2;
    return {{{funnel(early_high, early_low, half_bits_ + odd_step), false},
             {funnel(early_high, early_low, half_bits_), false},
             {funnel(early_high, early_low, odd_step), false},
             {early_low, false},
             {funnel(late_high, late_low, half_bits_ + odd_step), false},
             {funnel(late_high, late_low, half_bits_), false},
             {funnel(late_high, late_low, odd_step), false},
             {late_low, false}}};
  }

 private:
  uint32_t half_bits_;
  std::array<uint32_t, 3> offsets_{};
  uint32_t shift_ = 0;
};

// At four bits a lane has a word of its own, and states that lie four apart are a word's halves.
class FourBits {
 public:
  static constexpr int pitch = exl3::tile_bytes(four_bits);

  TREADLE_HOST_DEVICE FourBits(int /*half_bits*/, int lane)
      : before_(4U * (lane - 1) % pitch), own_(4U * lane) {}

  template <class WordAt>
  TREADLE_HOST_DEVICE States read(const WordAt& word_at) const {
    const uint32_t before = word_at(before_);
    const uint32_t own = word_at(own_);
    const uint32_t pairs[] = {funnel(before, own, 12), funnel(before, own, 8),
                              funnel(before, own, 4), own};
    return {{{pairs[0], true},
             {pairs[1], true},
             {pairs[2], true},
             {pairs[3], true},
             {pairs[0], false},
             {pairs[1], false},
             {pairs[2], false},
             {pairs[3], false}}};
  }

 private:
  uint32_t before_;
  uint32_t own_;
};

}  // namespace treadle::quantized::trellis
