#include "quantized/cpu/expand.h"

#include <algorithm>
#include <array>

#include "quantized/cpu/blocks.h"

namespace treadle::quantized::inline TREADLE_ISA {
namespace {

using namespace cpu;

// 32 bits hold a quad's four states up to this rate, and two beyond it.
constexpr int max_half_bits_of_one_window = 10;

// Lane i takes word `indices[i]` of those from `first` on, which reach beyond a tile only if it has
// fewer than `lanes`.
TREADLE_INLINE Bits pick_words(const uint16_t* tile, int words, int first, Ints indices) {
  const uint16_t* source = tile + int64_t{2} * first;
#if defined(TREADLE_ISA_AVX512)
  const auto mask = static_cast<__mmask16>((1U << std::min(words, lanes)) - 1);
  return std::bit_cast<Bits>(_mm512_permutexvar_epi32(std::bit_cast<__m512i>(indices),
                                                      _mm512_maskz_loadu_epi32(mask, source)));
#elif defined(TREADLE_ISA_AVX2)
  static_cast<void>(words);
  return std::bit_cast<Bits>(
      _mm256_permutevar8x32_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)),
                                  std::bit_cast<__m256i>(indices)));
#else
  static_cast<void>(words);
  Bits picked{};
  for (int lane = 0; lane < lanes; ++lane) picked[lane] = exl3::word(source, indices[lane] % 4U);
  return picked;
#endif
}

// Transposes 8 x 8 elements. Each round moves the lowest bit of an index to its top.
template <size_t count>
TREADLE_INLINE void transpose_square(std::array<Vec, count>& square) {
  unroll<3>([&](auto /*round*/) TREADLE_INLINE_LAMBDA {
    const std::array before = square;
    unroll<count / 2>([&](auto pair) TREADLE_INLINE_LAMBDA {
      square[pair] = even_lanes(before[2 * pair], before[2 * pair + 1]);
      square[count / 2 + pair] = odd_lanes(before[2 * pair], before[2 * pair + 1]);
    });
  });
}

TREADLE_INLINE Ints sum_of_bytes(Bits u) {
#if defined(TREADLE_ISA_AVX512)
  const __m512i pairs = _mm512_maddubs_epi16(std::bit_cast<__m512i>(u), _mm512_set1_epi8(1));
  return std::bit_cast<Ints>(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(TREADLE_ISA_AVX2)
  const __m256i pairs = _mm256_maddubs_epi16(std::bit_cast<__m256i>(u), _mm256_set1_epi8(1));
  return std::bit_cast<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
  const Bits pairs = (u & 0x00ff00ffU) + (u >> 8 & 0x00ff00ffU);
  return std::bit_cast<Ints>((pairs & 0xffffU) + (pairs >> 16));
#endif
}

// The upper half of (u & halves_mask) ^ halves_flip. The exponent's top bits are constants, so
// widening it needs no addition.
TREADLE_INLINE Vec upper_half(Bits u) {
  constexpr uint32_t mask = 0x80000000U | (exl3::halves_mask & 0x7fffU) << 13;
  constexpr auto flip = std::bit_cast<uint32_t>(exl3::from_normal_float16(exl3::halves_flip));
  return std::bit_cast<Vec>((std::bit_cast<Bits>(std::bit_cast<Ints>(u) >> 3) & mask) ^ flip);
}

// `Codebook::value`, on vectors.
template <bool sums_bytes>
TREADLE_INLINE Vec values_of(Bits states, const exl3::Codebook& codebook) {
  const Bits product = states * codebook.multiplier;
  Vec exact;
  if constexpr (sums_bytes) {
    constexpr float shift = exl3::byte_sum_base * exl3::byte_sum_step + exl3::byte_sum_shift;
    exact = fma(to_floats(sum_of_bytes(product)), splat(exl3::byte_sum_step), splat(shift));
  } else {
    const Bits u = product + codebook.increment;
    exact = upper_half(u) + upper_half(u << 16);
  }
  // Beside 2^13 times itself, a float keeps only the 11 digits of a float16.
  return fma(exact, splat(-0x1p13F), fma(exact, splat(0x1p13F), exact));
}

}  // namespace

void expand_blocks(const Weight& weight, int64_t column, int64_t first, int64_t count,
                   float* floats) {
  gguf::with_block(weight.type, [&]<class Block>(Block) {
    const uint8_t* block = weight.row(column) + first / Block::weights * Block::bytes;
    for (float *at = floats, *end = at + count; at < end; at += Block::weights) {
      const Weights<Block> weights(block);
      for_each_vector<Block>([&](int e) TREADLE_INLINE_LAMBDA { store(at + e, weights[e]); });
      block += Block::bytes;
    }
  });
}

Trellis::Trellis(const Weight& weight) : weight_(weight) {
  for (int vector = 0; vector < vectors; ++vector) {
    gathers_[0][vector] = gather_of(vector, 3);
    gathers_[1][vector] = gather_of(vector, 1);
  }
}

Trellis::Gather Trellis::gather_of(int vector, int state) const {
  const auto window_of = [&](int lane) {
    return exl3::window(weight_.half_bits, (vector * lanes + lane) * quad + state);
  };
  const int last_start = std::max(exl3::tile_words(weight_.half_bits) - lanes, 0);
  Gather gather{.first_high = std::clamp(window_of(0).low - 1, 0, last_start),
                .first_low = std::min(window_of(0).low, last_start)};
  for (int lane = 0; lane < lanes; ++lane) {
    const exl3::Window window = window_of(lane);
    gather.high[lane] = window.low - 1 - gather.first_high;
    gather.low[lane] = window.low - gather.first_low;
    gather.shift[lane] = window.shift;
  }
  return gather;
}

template <int windows, bool sums_bytes>
void Trellis::expand(const matmul::Block& block, Floats floats) const {
  constexpr int side = exl3::tile_side;
  const int half_bits = weight_.half_bits;
  const int words = exl3::tile_words(half_bits);
  const exl3::Codebook codebook = weight_.codebook;

  // How far above its window's end each state of a quad ends.
  constexpr int states = quad / windows;
  std::array<Bits, quad> shifts{};
  for (int state = 0; state < quad; ++state) {
    const int last = state / states * states + states - 1;
    shifts[state] += exl3::state_end(half_bits, last) - exl3::state_end(half_bits, state);
  }

  const auto expand_tile = [&](const uint16_t* tile, Floats values) TREADLE_INLINE_LAMBDA {
    const Bits last_word = Bits{} + exl3::word(tile, words - 1);
    unroll<windows>([&](auto window) TREADLE_INLINE_LAMBDA {
      std::array<Vec, vectors> bits;
      unroll<vectors>([&](auto vector) TREADLE_INLINE_LAMBDA {
        const Gather& gather = gathers_[window][vector];
        const Bits low = pick_words(tile, words, gather.first_low, gather.low);
        Bits high = pick_words(tile, words, gather.first_high, gather.high);
        if constexpr (vector * lanes < 8) high = gather.high < 0 ? last_word : high;
        bits[vector] =
            std::bit_cast<Vec>(low >> gather.shift | (high + high) << (gather.shift ^ 31));
      });

      // Quads run down the columns, 8 to a pair of them. This lays them along the rows.
      transpose_square(bits);
      unroll<vectors * states>([&](auto index) TREADLE_INLINE_LAMBDA {
        constexpr int vector = index / states;
        constexpr int state = quad - 1 - window * states - index % states;
        constexpr int row = exl3::row_of(vector * lanes / side * 8 + state);
        Bits aligned = std::bit_cast<Bits>(bits[vector]);
        if constexpr (index % states != 0) aligned >>= shifts[state];
        store(values.row(row) + vector * lanes % side,
              values_of<sums_bytes>(aligned & 0xffffU, codebook));
      });
    });
  };

  for (int64_t row = 0; row < block.rows; row += side) {
    const uint16_t* tile = weight_.tile((block.first_row + row) / side, block.first_column / side);
    for (int64_t column = 0; column < block.columns; column += side, tile += int64_t{2} * words) {
      expand_tile(tile, {floats.row(row) + column, floats.pitch});
    }
  }
}

void Trellis::expand(const matmul::Block& block, Floats floats) const {
  const bool sums_bytes = weight_.codebook.sums_bytes();
  if (weight_.half_bits <= max_half_bits_of_one_window) {
    sums_bytes ? expand<1, true>(block, floats) : expand<1, false>(block, floats);
  } else {
    sums_bytes ? expand<2, true>(block, floats) : expand<2, false>(block, floats);
  }
}

// The transform of 128 is that of 32 on each quarter, and that of 4 across them.
void rotate(float* floats, int64_t count) {
  static_assert(exl3::rotation == 4 * cache_group);
  for (float* run = floats; run < floats + count; run += exl3::rotation) {
    rotate_groups(run, exl3::rotation);
    for (float* at = run; at < run + cache_group; at += lanes) {
      std::array<Vec, 4> quarters;
      for (int64_t i = 0; i < 4; ++i) quarters[i] = load(at + i * cache_group) * 0.5F;
      butterflies<1>(quarters);
      butterflies<2>(quarters);
      for (int64_t i = 0; i < 4; ++i) store(at + i * cache_group, quarters[i]);
    }
  }
}

void multiply(float* floats, int64_t count, const uint16_t* multipliers) {
  const auto* halves = reinterpret_cast<const Float16*>(multipliers);
  for (int64_t at = 0; at < count; at += lanes) {
    store(floats + at, load(floats + at) * load(halves + at));
  }
}

}  // namespace treadle::quantized::inline TREADLE_ISA
