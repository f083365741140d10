// Which weights dropout keeps: a function of (seed, sequence, head, query, key) alone.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/integer.h"

namespace treadle::attention {

struct PhiloxWords {
  uint32_t at[4];
};

// Philox4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), with the fewest rounds
// that pass BigCrush.
struct Philox {
  static constexpr int rounds = 7;
  static constexpr uint32_t multiplier_0 = 0xD2511F53;
  static constexpr uint32_t multiplier_1 = 0xCD9E8D57;
  static constexpr uint32_t key_step_0 = 0x9E3779B9;
  static constexpr uint32_t key_step_1 = 0xBB67AE85;

  TREADLE_HOST_DEVICE static constexpr uint32_t high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
    if (!std::is_constant_evaluated()) return __umulhi(a, b);  // spares an addition of zero
#endif
    return static_cast<uint32_t>(uint64_t{a} * b >> 32);
  }

  TREADLE_HOST_DEVICE static constexpr PhiloxWords encrypt(PhiloxWords words, uint64_t key) {
    auto key_0 = static_cast<uint32_t>(key);
    auto key_1 = static_cast<uint32_t>(key >> 32);
    for (int round = 0; round < rounds; ++round, key_0 += key_step_0, key_1 += key_step_1) {
      words = {{high_product(multiplier_1, words.at[2]) ^ words.at[1] ^ key_0,
                multiplier_1 * words.at[2],
                high_product(multiplier_0, words.at[0]) ^ words.at[3] ^ key_1,
                multiplier_0 * words.at[0]}};
    }
    return words;
  }
};

// Each weight has a 16-bit draw. One Philox call gives a block of eight, for the keys of one query
// that one lane holds in the tensor cores' layout: out of a span of 32 keys, block 4 * span + lane
// has keys 8 * word + 2 * lane + half.
//
// Queries and keys here are absolute: the caller adds `q_offset` and `k_offset`.
struct Dropout {
  static constexpr int span = 32;

  uint64_t seed_value = 0;
  const uint64_t* seed_address = nullptr;  // on the device; takes the value's place
  uint32_t threshold = 0;                  // draws below it are dropped; below 2^16, 0 for none
  float factor = 1;                        // for what is kept: 1 / (1 - rate)
  int q_offset = 0;
  int k_offset = 0;

  TREADLE_HOST_DEVICE explicit constexpr operator bool() const { return threshold != 0; }

  TREADLE_HOST_DEVICE constexpr uint64_t seed() const {
    return seed_address != nullptr ? *seed_address : seed_value;
  }

  TREADLE_HOST_DEVICE static constexpr uint32_t block_of(uint32_t key) {
    return key / span * 4 + key % 8 / 2;
  }

  TREADLE_HOST_DEVICE static constexpr PhiloxWords draws(uint64_t seed, uint32_t sequence,
                                                         uint32_t head, uint32_t query,
                                                         uint32_t block) {
    return Philox::encrypt({{query, block, head, sequence}}, seed);
  }

  // Half 0 is a word's low bits.
  TREADLE_HOST_DEVICE constexpr bool keeps(uint32_t word, uint32_t half) const {
    return (half == 0 ? word << 16 : word) >= threshold << 16;
  }

  TREADLE_HOST_DEVICE constexpr bool keeps(uint64_t seed, uint32_t sequence, uint32_t head,
                                           uint32_t query, uint32_t key) const {
    // Selected, not indexed, so that on a GPU the words stay in registers.
    const PhiloxWords words = draws(seed, sequence, head, query, block_of(key));
    const uint32_t early = (key & 8) == 0 ? words.at[0] : words.at[1];
    const uint32_t late = (key & 8) == 0 ? words.at[2] : words.at[3];
    return keeps((key & 16) == 0 ? early : late, key % 2);
  }
};

}  // namespace treadle::attention
