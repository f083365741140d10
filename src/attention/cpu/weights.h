// From a vector's scores to its weights, with the options that act on single scores around the
// softmax. A call without them pays one branch for each tile.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "attention/cpu/task.h"

namespace treadle::attention::TREADLE_ISA {

inline constexpr int longest_key_tile = 128;

// The scores of `rows` rows for a range of keys, laid out as `Softmax<rows>` takes them.
template <int rows>
class ScoreTile {
 public:
  ScoreTile(const Task& task, int first_row, Vec* scores, int64_t stride, KeyRange keys)
      : task_(task), options_(task.problem.scores), scores_(scores), stride_(stride), keys_(keys) {
    for (int row = 0; row < rows; ++row) {
      places_[row] = task.place_of(std::min(first_row + row, task.tile.rows - 1));
    }
  }

  void apply_options() {
    if (options_.softcap != 0) cap([](int, Vec) {});
    add_terms();
  }

  // Calls `note(at, tanh)` for each vector.
  template <class Note>
  void cap(const Note& note) {
    const float softcap = options_.softcap;
    const float inverse = 1 / softcap;
    for (int at = 0, count = vectors(); at < count; ++at) {
      const Vec squashed = tanh(score(at) * inverse);
      score(at) = softcap * squashed;
      note(at, squashed);
    }
  }

  // All that follows the softcap.
  void add_terms() {
    if (options_.slopes) subtract_distances();
    if (options_.bias || options_.mask || options_.block_mask) add_bias_and_masks();
  }

  void drop() {
    const Dropout dropout = options_.dropout;
    const Ints queries = each_lane<Ints>([&](Place at) { return at.query + dropout.q_offset; });
    const Ints heads = each_lane<Ints>([](Place at) { return at.head; });
    const int begin = keys_.begin + dropout.k_offset;
    if constexpr (rows == lanes) {
      // The lanes share their key, so all eight draws of a block are used.
      const int end = keys_.end + dropout.k_offset;
      for (int span = begin - begin % Dropout::span; span < end; span += Dropout::span) {
        for (int first = span; first < span + 8; first += 2) {
          const std::array<Bits, 4> words = draws(queries, heads, Ints{} + first);
          unroll<8>([&](auto draw) TREADLE_INLINE_LAMBDA {
            const int key = first + draw / 2 * 8 + draw % 2;
            if (key < begin || key >= end) return;
            keep(key - begin, draw % 2 == 0 ? words[draw / 2] & 0xffffU : words[draw / 2] >> 16);
          });
        }
      }
    } else {
      for (int at = 0; at < vectors(); ++at) {
        const Ints keys = lane_indices() / rows + begin + at * keys_per_vector;
        const std::array<Bits, 4> words = draws(queries, heads, keys);
        const Bits early = (keys & 8) == 0 ? words[0] : words[1];
        const Bits late = (keys & 8) == 0 ? words[2] : words[3];
        const Bits word = (keys & 16) == 0 ? early : late;
        keep(at, (keys & 1) == 0 ? word & 0xffffU : word >> 16);
      }
    }
  }

 private:
  static constexpr int keys_per_vector = Softmax<rows>::keys_per_vector;
  static constexpr float hidden = -std::numeric_limits<float>::infinity();

  int vectors() const { return ceil_div(keys_.count(), keys_per_vector); }
  Vec& score(int at) const { return scores_[at * stride_]; }

  template <class Vector, class ValueOf>
  Vector each_lane(const ValueOf& value_of) const {
    Vector values{};
    for (int lane = 0; lane < lanes; ++lane) values[lane] = value_of(places_[lane % rows]);
    return values;
  }

  void subtract_distances() {
    const Vec slopes =
        -each_lane<Vec>([&](Place at) { return options_.slope(task_.tile.sequence, at.head); });
    Ints distances = each_lane<Ints>([&](Place at) { return at.query + task_.diagonal(); }) -
                     (lane_indices() / rows + keys_.begin);
    for (int at = 0, count = vectors(); at < count; ++at, distances -= keys_per_vector) {
      score(at) = fma(slopes, abs(__builtin_convertvector(distances, Vec)), score(at));
    }
  }

  // Each row's bias and masks become one run of floats, and the runs are then transposed.
  void add_bias_and_masks() {
    if (!options_.bias && !options_.mask && blocks_show_all()) return;
    alignas(Vec) float added[rows][longest_key_tile];
    for (int row = 0; row < rows; ++row) read_row(places_[row], added[row]);

    const auto add = [&](int at, Vec bias) TREADLE_INLINE_LAMBDA {
      score(at) = bias == hidden ? bias : score(at) + bias;
    };
    const int count = vectors();
    if constexpr (rows == lanes) {
      for (int first = 0; first < count; first += lanes) {
        Vec block[lanes];
        unroll<lanes>([&](auto row)
                          TREADLE_INLINE_LAMBDA { block[row] = load(&added[row][first]); });
        transpose(block);
        unroll<lanes>([&](auto key) TREADLE_INLINE_LAMBDA {
          if (first + key < count) add(first + key, block[key]);
        });
      }
    } else {
      for (int at = 0; at < count; ++at) {
        Vec bias{};
        for (int lane = 0; lane < lanes; ++lane) {
          bias[lane] = added[lane % rows][at * keys_per_vector + lane / rows];
        }
        add(at, bias);
      }
    }
  }

  bool blocks_show_all() const {
    return task_.block_coverage(places_.front().query, places_.back().query + 1, keys_) ==
           Coverage::all;
  }

  // Fills whole vectors.
  void read_row(Place at, float* __restrict added) const {
    const int sequence = task_.tile.sequence;
    const int count = keys_.count();
    if (const ScoreView& bias = options_.bias) {
      const int64_t first = bias.index(sequence, at.head, at.query, keys_.begin);
      with_element(bias.dtype, [&]<class Element>(Element) {
        widen_row(static_cast<const Element*>(bias.data) + first, bias.key_stride, count, added,
                  [](Vec v) { return v; });
      });
    } else {
      for (int key = 0; key < longest_key_tile; key += lanes) store(added + key, Vec{});
    }

    if (const ScoreView& mask = options_.mask) {
      const uint8_t* shows = task_.mask_row(at) + keys_.begin * mask.key_stride;
      if (const int64_t stride = mask.key_stride; stride == 1) {
        for (int key = 0; key < count; ++key) added[key] = shows[key] != 0 ? added[key] : hidden;
      } else {
        for (int key = 0; key < count; ++key)
          added[key] = shows[key * stride] != 0 ? added[key] : hidden;
      }
    }

    if (const BlockMask& mask = options_.block_mask) {
      const int block_row = at.query / mask.queries;
      for (int block = keys_.begin / mask.keys; block * mask.keys < keys_.end; ++block) {
        if (mask.blocks.shows(mask.blocks.index(sequence, at.head, block_row, block))) continue;
        const int first = block * mask.keys - keys_.begin;
        std::fill(added + std::max(first, 0), added + std::min(first + mask.keys, count), hidden);
      }
    }
  }

  // The block of each lane's absolute query and key. The compiler vectorises this loop.
  std::array<Bits, 4> draws(Ints queries, Ints heads, Ints keys) const {
    const uint64_t seed = options_.dropout.seed();
    const int sequence = task_.tile.sequence;
    using Lanes = std::array<uint32_t, lanes>;
    const auto query = std::bit_cast<Lanes>(queries);
    const auto head = std::bit_cast<Lanes>(heads);
    const auto key = std::bit_cast<Lanes>(keys);
    std::array<Lanes, 4> words;
#pragma GCC unroll 1
    for (int lane = 0; lane < lanes; ++lane) {
      const PhiloxWords drawn =
          Dropout::draws(seed, sequence, head[lane], query[lane], Dropout::block_of(key[lane]));
      for (int word = 0; word < 4; ++word) words[word][lane] = drawn.at[word];
    }
    return std::bit_cast<std::array<Bits, 4>>(words);
  }

  TREADLE_INLINE void keep(int at, Bits draws) const {
    const auto threshold = static_cast<int>(options_.dropout.threshold);
    score(at) = std::bit_cast<Ints>(draws) >= threshold ? score(at) : Vec{};
  }

  const Task& task_;
  const ScoreOptions& options_;
  Vec* scores_;
  int64_t stride_;  // in vectors
  KeyRange keys_;
  std::array<Place, rows> places_;  // rows past the task's last repeat it
};

template <int rows>
[[gnu::noinline]] Vec weigh_with_options(const Task& task, int first_row, Softmax<rows>& softmax,
                                         Vec* scores, int64_t stride, KeyRange keys) {
  ScoreTile<rows> tile(task, first_row, scores, stride, keys);
  tile.apply_options();
  const Vec shrink = softmax.update(scores, stride, keys.begin, keys.count(), task.scale);
  if (task.problem.scores.dropout) tile.drop();
  return shrink;
}

// Turns the scores of the `rows` rows from `first_row` on into weights. Returns the factor by which
// sums over earlier keys shrink.
template <int rows>
TREADLE_INLINE Vec weigh(const Task& task, int first_row, Softmax<rows>& softmax, Vec* scores,
                         int64_t stride, KeyRange keys) {
  if (task.has_score_options)
    return weigh_with_options(task, first_row, softmax, scores, stride, keys);
  return softmax.update(scores, stride, keys.begin, keys.count(), task.scale);
}

}  // namespace treadle::attention::TREADLE_ISA
