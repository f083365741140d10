// The vector of floats of the instruction set being compiled, and its arithmetic.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "cpu/element.h"

#if !defined(TREADLE_ISA)
#error "Only files given to treadle_cpu_sources() may use vectors"
#elif defined(TREADLE_ISA_AVX512) || defined(TREADLE_ISA_AVX2)
// GCC 12 warns of the values that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(TREADLE_ISA_NEON)
#include <arm_neon.h>
#endif

namespace treadle::cpu::inline TREADLE_ISA {

#if defined(TREADLE_ISA_AVX512)
inline constexpr int lanes = 16;
inline constexpr int registers = 32;
#elif defined(TREADLE_ISA_AVX2)
inline constexpr int lanes = 8;
inline constexpr int registers = 16;
#elif defined(TREADLE_ISA_NEON)
inline constexpr int lanes = 4;
inline constexpr int registers = 32;
#else
inline constexpr int lanes = 4;
inline constexpr int registers = 16;
#endif

// The operators work lane by lane, also with a scalar on one side. A comparison gives Ints of 0 or
// -1, `mask ? a : b` selects, `v[i]` is a lane, and std::bit_cast reinterprets.
using Vec = float __attribute__((vector_size(lanes * sizeof(float))));
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));
using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

// Calls `body(i)` for i from 0 to count - 1, each a compile-time constant, so that an array of
// vectors indexed by it stays in registers. Mark the lambda TREADLE_INLINE_LAMBDA.
#define TREADLE_INLINE_LAMBDA __attribute__((always_inline))

template <class Body, int... index>
TREADLE_INLINE void unroll(const Body& body, std::integer_sequence<int, index...> /*indices*/) {
  (body(std::integral_constant<int, index>{}), ...);
}

template <int count, class Body>
TREADLE_INLINE void unroll(const Body& body) {
  unroll(body, std::make_integer_sequence<int, count>{});
}

TREADLE_INLINE Vec splat(float value) { return value - Vec{}; }

template <int... lane>
TREADLE_INLINE Ints lane_indices(std::integer_sequence<int, lane...> /*indices*/) {
  return Ints{lane...};
}

// 0, 1, 2, ...
TREADLE_INLINE Ints lane_indices() {
  return lane_indices(std::make_integer_sequence<int, lanes>{});
}

// a * b + c, rounded once except on the baseline.
TREADLE_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(TREADLE_ISA_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(TREADLE_ISA_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(TREADLE_ISA_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both give `b` where either is NaN: max(splat(0), x) keeps x's NaN, and max(x, best) skips it.
TREADLE_INLINE Vec max(Vec a, Vec b) {
#if defined(TREADLE_ISA_AVX512)
  return _mm512_max_ps(a, b);
#elif defined(TREADLE_ISA_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

TREADLE_INLINE Vec min(Vec a, Vec b) {
#if defined(TREADLE_ISA_AVX512)
  return _mm512_min_ps(a, b);
#elif defined(TREADLE_ISA_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

TREADLE_INLINE Vec abs(Vec v) { return std::bit_cast<Vec>(std::bit_cast<Bits>(v) & 0x7fffffffU); }

template <auto source, int... lane>
TREADLE_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, lane...> /*indices*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{source(lane)...});
#endif
}

// Lane i of the result is lane `source(i)` of a followed by b.
template <auto source>
TREADLE_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<source>(a, b, std::make_integer_sequence<int, lanes>{});
}

// Lane maps for `shuffle`.
namespace from {

template <int distance>
constexpr int partner(int lane) {
  return lane ^ distance;
}

template <int parity>
constexpr int every_other(int lane) {
  return 2 * lane + parity;
}

// Of each pair of runs of `distance` lanes: a's first (or second) run, then b's.
template <int distance, int half>
constexpr int paired_runs(int lane) {
  return ((lane & distance) != 0 ? lanes + lane - distance : lane) + half * distance;
}

}  // namespace from

// Lane i takes lane i ^ distance.
template <int distance>
TREADLE_INLINE Vec swap_lanes(Vec v) {
  return shuffle<from::partner<distance>>(v, v);
}

// The even, or the odd, lanes of a followed by b.
TREADLE_INLINE Vec even_lanes(Vec a, Vec b) { return shuffle<from::every_other<0>>(a, b); }
TREADLE_INLINE Vec odd_lanes(Vec a, Vec b) { return shuffle<from::every_other<1>>(a, b); }

template <int distance = lanes / 2>
TREADLE_INLINE float reduce_add(Vec v) {
  if constexpr (distance == 0) {
    return v[0];
  } else {
    return reduce_add<distance / 2>(v + swap_lanes<distance>(v));
  }
}

template <int distance = lanes / 2>
TREADLE_INLINE float reduce_max(Vec v) {
  if constexpr (distance == 0) {
    return v[0];
  } else {
    return reduce_max<distance / 2>(max(v, swap_lanes<distance>(v)));
  }
}

// Lane i of the result is the sum of the lanes of rows[i]. Overwrites the `lanes` rows.
template <int distance = lanes / 2>
TREADLE_INLINE Vec reduce_add_each(Vec* rows) {
  if constexpr (distance == 0) {
    return rows[0];
  } else {
    unroll<distance>([&](auto row) TREADLE_INLINE_LAMBDA {
      const Vec a = rows[row];
      const Vec b = rows[row + distance];
      rows[row] = shuffle<from::paired_runs<distance, 0>>(a, b) +
                  shuffle<from::paired_runs<distance, 1>>(a, b);
    });
    return reduce_add_each<distance / 2>(rows);
  }
}

// Transposes `lanes` rows in place, by swapping ever smaller blocks across the diagonal.
template <int distance = lanes / 2>
TREADLE_INLINE void transpose(Vec* rows) {
  if constexpr (distance > 0) {
    unroll<lanes / 2>([&](auto pair) TREADLE_INLINE_LAMBDA {
      const int row = pair / distance * 2 * distance + pair % distance;
      const Vec a = rows[row];
      const Vec b = rows[row + distance];
      rows[row] = shuffle<from::paired_runs<distance, 0>>(a, b);
      rows[row + distance] = shuffle<from::paired_runs<distance, 1>>(a, b);
    });
    transpose<distance / 2>(rows);
  }
}

}  // namespace treadle::cpu::inline TREADLE_ISA
