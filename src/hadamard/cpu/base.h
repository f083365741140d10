// The base's part of a transform on the CPU: a small matrix product that mixes a block's segments.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "hadamard/cpu/lookahead.h"
#include "hadamard/problem.h"
#include "hadamard/signs.h"

namespace treadle::hadamard::TREADLE_ISA {

// Applies a built-in base in place, to `order` rows that lie `pitch` floats apart. Four inputs have
// only eight signed sums, up to an overall sign, and all rows share them: 9 additions a result for
// order 28, not 27.
template <const auto& signs, bool transpose>
void add_signed(float* first, int64_t columns, int64_t pitch, Lookahead& lookahead) {
  using cpu::Vec;
  constexpr int order = signs.size();
  for (float* column = first; column < first + columns; column += cpu::lanes) {
    lookahead.advance(int64_t{order} * cpu::lanes);
    std::array<Vec, order> sums;  // NOLINT(*-member-init): the first four inputs set all
    cpu::unroll<order / 4>([&](auto group) TREADLE_INLINE_LAMBDA {
      constexpr int from = 4 * group;
      const auto input = [&](int at) TREADLE_INLINE_LAMBDA {
        return cpu::load(column + (from + at) * pitch);
      };
      const std::array low{input(0) + input(1), input(0) - input(1)};
      const std::array high{input(2) + input(3), input(2) - input(3)};
      cpu::unroll<order>([&](auto to) TREADLE_INLINE_LAMBDA {
        constexpr std::array minus{is_negative(signs, transpose, to, from),
                                   is_negative(signs, transpose, to, from + 1),
                                   is_negative(signs, transpose, to, from + 2),
                                   is_negative(signs, transpose, to, from + 3)};
        const Vec a = low[minus[0] != minus[1]];
        const Vec b = high[minus[2] != minus[3]];
        const Vec four = minus[0] == minus[2] ? a + b : a - b;
        if constexpr (from == 0) {
          sums[to] = minus[0] ? -four : four;
        } else {
          sums[to] = minus[0] ? sums[to] - four : sums[to] + four;
        }
      });
    });
    cpu::unroll<order>([&](auto to)
                           TREADLE_INLINE_LAMBDA { cpu::store(column + to * pitch, sums[to]); });
  }
}

template <bool transpose>
auto signed_adder(int order) {
  if (order == 12) return add_signed<signs_12, transpose>;
  return order == 20 ? add_signed<signs_20, transpose> : add_signed<signs_28, transpose>;
}

class Mixer {
 public:
  explicit Mixer(const Problem& problem)
      : base_(problem.base),
        order_(base_.order),
        segment_(problem.segment()),
        weights_(base_.is_callers ? order_ * padded_order() : 0),
        inputs_(base_.is_callers ? order_ * wide_tile * cpu::lanes : 0) {
    if (!base_.is_callers) return;
    for (int from = 0; from < order_; ++from) {
      for (int to = 0; to < padded_order(); ++to) {
        weights_[from * padded_order() + to] =
            to < order_ ? read_float(base_.data, base_.dtype, base_.offset(to, from)) : 0;
      }
    }
  }

  // Mixes whole blocks in place. A run of one block may have a `gap` after each segment.
  void mix(float* run, int64_t count, int64_t gap, Lookahead& lookahead) const {
    if (base_.is_trivial()) return;
    if (segment_ < cpu::lanes) return mix_narrow(run, count, lookahead);
    for (int64_t first = 0; first < count; first += order_ * segment_) {
      mix_rows(run + first, segment_, segment_ + gap, lookahead);
    }
  }

 private:
  // A tile of sums fills half the registers.
  static constexpr int tile_rows = 4;
  static constexpr int wide_tile = cpu::registers / 2 / tile_rows;

  int64_t padded_order() const { return round_up(order_, tile_rows); }

  void mix_rows(float* first, int64_t columns, int64_t pitch, Lookahead& lookahead) const {
    if (!base_.is_callers) {
      const int order = base_.order;
      const auto add = base_.is_transposed ? signed_adder<true>(order) : signed_adder<false>(order);
      add(first, columns, pitch, lookahead);
    } else if (columns >= int64_t{wide_tile} * cpu::lanes) {
      multiply<wide_tile>(first, columns, pitch, lookahead);
    } else {
      multiply<1>(first, columns, pitch, lookahead);
    }
  }

  // Each strip of columns is copied first, since results take its place.
  template <int vectors>
  void multiply(float* first, int64_t columns, int64_t pitch, Lookahead& lookahead) const {
    constexpr int64_t strip = int64_t{vectors} * cpu::lanes;
    const int64_t weights_pitch = padded_order();
    for (float* column = first; column < first + columns; column += strip) {
      for (int from = 0; from < order_; ++from) {
        std::copy_n(column + from * pitch, strip, &inputs_[from * strip]);
      }
      for (int to = 0; to < order_; to += tile_rows) {
        lookahead.advance(tile_rows * strip);
        std::array<cpu::Vec, size_t{tile_rows} * vectors> sums{};
        for (int from = 0; from < order_; ++from) {
          cpu::unroll<tile_rows * vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
            const float weight = weights_[from * weights_pitch + to + at / vectors];
            const float* input = inputs_.data() + from * strip + at % vectors * cpu::lanes;
            sums[at] = cpu::fma(cpu::splat(weight), cpu::load(input), sums[at]);
          });
        }
        cpu::unroll<tile_rows * vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
          const int row = to + at / vectors;
          if (row >= order_) return;
          cpu::store(column + row * pitch + at % vectors * cpu::lanes, sums[at]);
        });
      }
    }
  }

  // Segments shorter than a vector share it with those of the next blocks.
  void mix_narrow(float* run, int64_t count, Lookahead& lookahead) const {
    const int64_t block = order_ * segment_;
    const int64_t together = order_ * cpu::lanes;
    const cpu::Scratch<float> gathered(together);
    std::fill_n(gathered.data(), together, 0.0F);
    for (int64_t first = 0; first < count; first += together) {
      const int64_t filled = std::min(together, count - first) / order_;
      const auto for_each_element = [&](const auto& visit) {
        for (int64_t lane = 0; lane < filled; ++lane) {
          float* column = run + first + lane / segment_ * block + lane % segment_;
          for (int64_t row = 0; row < order_; ++row) {
            visit(column[row * segment_], row * cpu::lanes + lane);
          }
        }
      };
      for_each_element([&](float element, int64_t place) { gathered[place] = element; });
      mix_rows(gathered.data(), cpu::lanes, cpu::lanes, lookahead);
      for_each_element([&](float& element, int64_t place) { element = gathered[place]; });
    }
  }

  const Base& base_;
  int64_t order_;
  int64_t segment_;
  cpu::Scratch<float> weights_;  // of a caller's base, as [from, to]
  cpu::Scratch<float> inputs_;   // one strip
};

}  // namespace treadle::hadamard::TREADLE_ISA
