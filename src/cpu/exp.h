// Exponentials, with a relative error below 3e-7. They keep NaN, and give exactly 1 for 0. A result
// below 2^-126 may be 0, and one above 2^127.5 may be infinite.
#pragma once

#include <bit>
#include <numbers>

#include "cpu/vector.h"

namespace treadle::cpu::inline TREADLE_ISA {

// Adding this to a small float rounds it to an integer n, and leaves 2^n's exponent field in the
// sum's low bits.
inline constexpr float exponent_shifter = 0x1.8p23F + 127;

// 2^(n + fraction) for n = shifted - exponent_shifter from -127 to 128, and |fraction| <= 0.5.
TREADLE_INLINE Vec exp2_of_parts(Vec shifted, Vec fraction) {
  // The minimax polynomial for relative error among those that are 1 at 0.
  Vec power = fma(splat(0.00132647273F), fraction, splat(0.00967151299F));
  power = fma(power, fraction, splat(0.0555073358F));
  power = fma(power, fraction, splat(0.240222424F));
  power = fma(power, fraction, splat(0.693147004F));
  power = fma(power, fraction, splat(1));
  return power * std::bit_cast<Vec>(std::bit_cast<Bits>(shifted) << 23);
}

// For x up to 128, which saves an instruction.
TREADLE_INLINE Vec exp2_bounded(Vec x) {
#if defined(TREADLE_ISA_AVX512)
  // One instruction gives x - floor(x), and one multiplies by 2^floor(x), so this polynomial is for
  // fractions from 0 to 1. The mask keeps out subnormal results, which are slow.
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec power = fma(splat(0.00186712982F), fraction, splat(0.00901703071F));
  power = fma(power, fraction, splat(0.0557999127F));
  power = fma(power, fraction, splat(0.240164444F));
  power = fma(power, fraction, splat(0.693151295F));
  power = fma(power, fraction, splat(1));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-126), _CMP_NLT_UQ), power, x);
#else
  x = max(splat(-127), x);
  const Vec shifted = x + exponent_shifter;
  return exp2_of_parts(shifted, x - (shifted - exponent_shifter));
#endif
}

TREADLE_INLINE Vec exp2(Vec x) { return exp2_bounded(min(splat(128), x)); }

TREADLE_INLINE Vec exp(Vec x) {
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr float ln2_high = 0x1.62ep-1F;
  constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
  constexpr float log2e = std::numbers::log2e_v<float>;
  x = min(splat(128 / log2e), max(splat(-127 / log2e), x));
  const Vec shifted = fma(x, splat(log2e), splat(exponent_shifter));
  const Vec n = shifted - exponent_shifter;
  const Vec rest = fma(n, splat(-ln2_low), fma(n, splat(-ln2_high), x));
  return exp2_of_parts(shifted, rest * log2e);
}

// With a relative error below 1e-6. Near 0 the quotient would cancel, so the series serves there.
TREADLE_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec series = fma(splat(62.0F / 2835), square, splat(-17.0F / 315));
  series = fma(series, square, splat(2.0F / 15));
  series = fma(series, square, splat(-1.0F / 3));
  const Vec power = exp2_bounded(abs(x) * (-2 * std::numbers::log2e_v<float>));
  const Vec quotient = (1.0F - power) / (1.0F + power);
  return square < 0.0625F ? fma(series * square, x, x) : x < 0.0F ? -quotient : quotient;
}

}  // namespace treadle::cpu::inline TREADLE_ISA
