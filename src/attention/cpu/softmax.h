// From products q . k to weights: the scale, the mask, and the softmax that sees one tile at a
// time. Everything works lane by lane, whichever rows and keys the lanes stand for.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "attention/problem.h"
#include "cpu/simd.h"

namespace treadle::attention::TREADLE_ISA {

using namespace cpu;

// scale * log2(e) as two factors: one of at most 1, with the sign, for the queries, and one of at
// least 1 for differences from a row's maximum. So no scale makes a score overflow, and a hidden
// score stays -inf under a scale that is zero or negative. Score options need scaled scores,
// so with them the queries take the scale itself.
struct Scale {
  float of_differences;
  float of_queries;

  explicit Scale(const Problem& problem)
      : of_differences(std::numbers::log2e_v<float>), of_queries(problem.scale) {
    if (problem.scores.any()) return;
    of_differences = std::max(1.0F, std::abs(problem.scale * std::numbers::log2e_v<float>));
    of_queries = problem.scale * std::numbers::log2e_v<float> / of_differences;
  }

  // The weight of a score that lies `difference` from the maximum. The subtraction comes first,
  // since fusing it with the multiplication would leave a residue at huge scores.
  TREADLE_INLINE Vec weight(Vec difference) const {
    return exp2_bounded(difference * of_differences);
  }

  // A score as the formula has it, and what a score of 1 stands for there.
  float natural(float score) const { return static_cast<float>(natural_unit() * score); }
  double natural_unit() const { return std::numbers::ln2 * of_differences; }
};

// The bands of one vector's rows.
class LaneBands {
 public:
  LaneBands() = default;

  // The first lane has the least query, and the last the greatest. The compiler vectorises this.
  TREADLE_INLINE LaneBands(const Band band, const std::array<int, lanes>& queries) {
    std::array<int, lanes> begins;
    std::array<int, lanes> ends;
#pragma GCC unroll 1
    for (int lane = 0; lane < lanes; ++lane) {
      begins[lane] = band.key_begin(queries[lane]);
      ends[lane] = band.key_end(queries[lane]);
    }
    key_begins_ = std::bit_cast<Ints>(begins);
    key_ends_ = std::bit_cast<Ints>(ends);
  }

  // The scores of the keys between these need no `apply`.
  int plain_key_begin() const { return key_begins_[lanes - 1]; }
  int plain_key_end() const { return key_ends_[0]; }

  TREADLE_INLINE Vec apply(Vec scores, Ints keys) const {
    const Ints is_visible = (keys >= key_begins_) & (keys < key_ends_);
    return is_visible ? scores : splat(-std::numeric_limits<float>::infinity());
  }

 private:
  Ints key_begins_;
  Ints key_ends_;
};

// Combines the lanes that lie a multiple of `period` apart.
template <int period, class Combine>
TREADLE_INLINE Vec fold(Vec v, const Combine& combine) {
  if constexpr (period >= lanes) {
    return v;
  } else {
    return fold<2 * period>(combine(v, swap_lanes<period>(v)), combine);
  }
}

// The running softmax of `rows` rows. A vector of scores holds lanes / rows keys, rows fastest.
template <int rows>
struct Softmax {
  static constexpr int keys_per_vector = lanes / rows;

  LaneBands bands;
  Vec maximum;
  Vec sum;

  // The maximum starts finite, so that -inf - it is no NaN.
  TREADLE_INLINE static Softmax start(const LaneBands& bands) {
    return {bands, splat(std::numeric_limits<float>::lowest()), Vec{}};
  }

  // Turns the scores of `keys` keys, in vectors `stride` apart, into weights. Returns the factor by
  // which sums over earlier keys shrink.
  Vec update(Vec* scores, int64_t stride, int first_key, int keys, const Scale scale) {
    const int count = ceil_div(keys, keys_per_vector);
    const Ints lane_keys = lane_indices() / rows + first_key;
    const auto mask = [&](int begin, int end) {
      for (int at = begin; at < end; ++at) {
        scores[at * stride] = bands.apply(scores[at * stride], lane_keys + at * keys_per_vector);
      }
    };
    mask(0, std::min(ceil_div(std::max(0, bands.plain_key_begin() - first_key), keys_per_vector),
                     count));
    mask(std::max(0, bands.plain_key_end() - first_key) / keys_per_vector, count);

    const Vec top = fold<rows>(max(largest(scores, stride, count), maximum), max);
    Vec added{};
    for (int at = 0; at < count; ++at) {
      scores[at * stride] = scale.weight(scores[at * stride] - top);
      added += scores[at * stride];
    }

    const Vec shrink = scale.weight(maximum - top);
    maximum = top;
    sum = fma(sum, shrink, fold<rows>(added, [](Vec a, Vec b) { return a + b; }));
    return shrink;
  }

 private:
  // In four chains, since each maximum takes four cycles.
  TREADLE_INLINE static Vec largest(const Vec* scores, int64_t stride, int count) {
    Vec tops[4] = {scores[0], scores[0], scores[0], scores[0]};
    int at = 0;
    for (; at + 4 <= count; at += 4) {
      unroll<4>([&](auto chain) TREADLE_INLINE_LAMBDA {
        tops[chain] = max(tops[chain], scores[(at + chain) * stride]);
      });
    }
    for (; at < count; ++at) tops[0] = max(tops[0], scores[at * stride]);
    return max(max(tops[0], tops[1]), max(tops[2], tops[3]));
  }
};

}  // namespace treadle::attention::TREADLE_ISA
