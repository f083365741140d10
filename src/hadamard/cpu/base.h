// The base's part of a transform on the CPU: a small matrix product that mixes a block's segments.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "hadamard/cpu/lookahead.h"
#include "hadamard/problem.h"

namespace treadle::hadamard::inline TREADLE_ISA {

class Mixer {
 public:
  // For runs of up to `longest` elements.
  Mixer(const Problem& problem, int64_t longest)
      : order_(problem.base.order),
        segment_(problem.segment()),
        padded_order_(round_up(order_, tile_rows)),
        weights_(order_ * padded_order_),
        mixed_(problem.base.is_trivial() ? 0 : longest + (order_ + 1) * cpu::lanes) {
    for (int from = 0; from < order_; ++from) {
      for (int to = 0; to < padded_order_; ++to) {
        weights_[from * padded_order_ + to] = to < order_ ? problem.base.weight(to, from) : 0;
      }
    }
  }

  // Mixes whole blocks, and returns where the result lies: in `run`, or in a buffer of its own.
  float* mix(float* run, int64_t count, Lookahead& lookahead) const {
    if (segment_ < cpu::lanes) return mix_narrow(run, count, lookahead);
    for (int64_t first = 0; first < count; first += order_ * segment_) {
      if (segment_ >= wide_tile * cpu::lanes) {
        multiply<wide_tile>(run + first, segment_, mixed_.data() + first, lookahead);
      } else {
        multiply<1>(run + first, segment_, mixed_.data() + first, lookahead);
      }
    }
    return mixed_.data();
  }

 private:
  // A tile of sums fills half the registers.
  static constexpr int tile_rows = 4;
  static constexpr int wide_tile = cpu::registers / 2 / tile_rows;

  // results[order, columns] = weights x inputs[order, columns]
  template <int vectors>
  void multiply(const float* inputs, int64_t columns, float* results, Lookahead& lookahead) const {
    for (int64_t column = 0; column < columns; column += vectors * cpu::lanes) {
      for (int to = 0; to < order_; to += tile_rows) {
        lookahead.advance<tile_rows * vectors * cpu::lanes>();
        std::array<cpu::Vec, tile_rows * vectors> sums{};
        for (int from = 0; from < order_; ++from) {
          cpu::unroll<tile_rows * vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
            const float weight = weights_[from * padded_order_ + to + at / vectors];
            const float* input = inputs + from * columns + column + at % vectors * cpu::lanes;
            sums[at] = cpu::fma(cpu::splat(weight), cpu::load(input), sums[at]);
          });
        }
        cpu::unroll<tile_rows * vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
          const int row = to + at / vectors;
          if (row >= order_) return;
          cpu::store(results + row * columns + column + at % vectors * cpu::lanes, sums[at]);
        });
      }
    }
  }

  // Segments shorter than a vector share it with those of the next blocks.
  float* mix_narrow(float* run, int64_t count, Lookahead& lookahead) const {
    const int64_t block = order_ * segment_;
    const int64_t together = order_ * cpu::lanes;
    const cpu::Scratch<float> inputs(together);
    std::fill_n(inputs.data(), together, 0.0F);
    for (int64_t first = 0; first < count; first += together) {
      const int64_t filled = std::min(together, count - first) / order_;
      const auto for_each_element = [&](const auto& visit) {
        for (int64_t lane = 0; lane < filled; ++lane) {
          float* column = run + first + lane / segment_ * block + lane % segment_;
          for (int row = 0; row < order_; ++row) {
            visit(column[row * segment_], row * cpu::lanes + lane);
          }
        }
      };
      for_each_element([&](float element, int64_t place) { inputs[place] = element; });
      multiply<1>(inputs.data(), cpu::lanes, mixed_.data(), lookahead);
      for_each_element([&](float& element, int64_t place) { element = mixed_[place]; });
    }
    return run;
  }

  int64_t order_;
  int64_t segment_;
  int64_t padded_order_;
  cpu::Scratch<float> weights_;  // [from, to]
  cpu::Scratch<float> mixed_;
};

}  // namespace treadle::hadamard::inline TREADLE_ISA
