// The sums of dk and dv: where they lie, what adds to them, and in which order.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>
#include <thread>

#include "attention/cpu/key_rows.h"
#include "attention/cpu/panels.h"

namespace treadle::attention::backward::TREADLE_ISA {

using namespace attention::TREADLE_ISA;

// A block of sums for dk or dv takes 3/4 of the registers too, in a shape that divides head sizes.
inline constexpr int block_keys = 6;
inline constexpr int block_vectors = registers / 8;

// The sums of dk and dv for a unit's keys, each a row of whole vectors.
class KeySums {
 public:
  static int64_t vectors_each(const attention::Problem& call) {
    return ceil_div(call.head_dim, lanes) + ceil_div(call.value_dim, lanes);
  }

  KeySums(const attention::Problem& call, Vec* memory, KeyRange keys)
      : dk_vectors_(ceil_div(call.head_dim, lanes)),
        dv_vectors_(ceil_div(call.value_dim, lanes)),
        dk_(memory),
        dv_(memory + keys.count() * dk_vectors_),
        first_key_(keys.begin) {}

  Vec* dk(int key) const { return dk_ + (key - first_key_) * dk_vectors_; }
  Vec* dv(int key) const { return dv_ + (key - first_key_) * dv_vectors_; }

 private:
  int64_t dk_vectors_;
  int64_t dv_vectors_;
  Vec* dk_;
  Vec* dv_;
  int first_key_;
};

// The key up to which a tile has added to the sums. Each tile stays behind its leader, which has
// started before it, so every sum takes its rows in one order however many threads there are.
class alignas(cache_line_bytes) Progress {
 public:
  static constexpr int finished = std::numeric_limits<int>::max();

  void reach(int key) { key_.store(key, std::memory_order_release); }

  void wait_for(int key) const {
    while (key_.load(std::memory_order_acquire) < key) std::this_thread::yield();
  }

 private:
  std::atomic<int> key_ = 0;
};

// A tile's rows of q or d_out, in both layouts.
class TileRows {
 public:
  TileRows(int row_vectors, int channels)
      : vectors_(ceil_div(channels, lanes)),
        transposed_(row_vectors, vectors_ * lanes),
        upright_(int64_t{round_up(row_vectors, panel_vectors)} * lanes * vectors_) {}

  const Panels& transposed() const { return transposed_; }

  void read(int vector, const float* rows, int64_t stride) const {
    transposed_.read(vector, rows, stride);
    const int first_row = vector % panel_vectors * lanes;
    for (int first = 0; first < vectors_; first += block_vectors) {
      const int width = width_of(first);
      Vec* next = block(vector, first) + int64_t{first_row} * width;
      for (int row = 0; row < lanes; ++row) {
        for (int64_t at = first; at < first + width; ++at) {
          *next++ = load(rows + row * stride + at * lanes);
        }
      }
    }
  }

  // sums[key] += sum over the panel's first `rows` rows of factors[key][row] * row
  void add_to(Vec* sums, int keys, int vector, int rows, const Vec* factors) const {
    const int64_t across = transposed_.width(vector) * lanes;
    for (int first = 0; first < vectors_; first += block_vectors) {
      unroll<block_vectors>([&](auto narrower) {
        if (width_of(first) != block_vectors - narrower) return;
        add_block<block_vectors - narrower>(sums + first, keys, block(vector, first), rows,
                                            reinterpret_cast<const float*>(factors), across);
      });
    }
  }

 private:
  int width_of(int first) const { return std::min<int>(block_vectors, vectors_ - first); }

  // The layout is [panel][block of channels][row][vector of the block].
  Vec* block(int vector, int first) const {
    return &upright_[(vector / panel_vectors * vectors_ + first) * panel_rows];
  }

  template <int width>
  [[gnu::noinline]] void add_block(Vec* sums, int keys, const Vec* block, int rows,
                                   const float* factors, int64_t across) const {
    const int64_t stride = vectors_;
    for (int key = 0; key < keys; key += block_keys) {
      multiply_strip<width, block_keys>(factors + key * across, across, 1, block, rows,
                                        [&](int i, int v, Vec added) TREADLE_INLINE_LAMBDA {
                                          if (key + i < keys) sums[(key + i) * stride + v] += added;
                                        });
    }
  }

  int64_t vectors_;  // of a row
  Panels transposed_;
  Scratch<Vec> upright_;
};

}  // namespace treadle::attention::backward::TREADLE_ISA
