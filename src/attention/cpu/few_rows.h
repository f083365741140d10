// Attention for a tile of a few rows, as when a model generates text. It is bound by memory.
//
// Channels lie along the lanes, so no lane is idle and K and V are read where they lie.
#pragma once

#include <algorithm>
#include <array>

#include "attention/cpu/task.h"
#include "attention/cpu/weights.h"

namespace treadle::attention::TREADLE_ISA {

// From here on the rows fill enough lanes for ManyRows to be faster.
inline constexpr int most_few_rows = 8;

inline constexpr int few_rows_key_tile = 32;

// A tile of dense rows of whole vectors. `starts` has each row, and a tile later the one that is
// prefetched beside it. Rows past the last repeat it.
template <class Element>
struct PlainTile {
  const void* const* starts;

  TREADLE_INLINE const Element* fetch(int64_t key, int64_t element) const {
    __builtin_prefetch(static_cast<const Element*>(starts[few_rows_key_tile + key]) + element, 0,
                       2);
    return static_cast<const Element*>(starts[key]) + element;
  }

  TREADLE_INLINE Vec read(int64_t key, int64_t channel) const { return load(fetch(key, channel)); }
};

// The same of quantized rows, which are decoded in registers.
template <CacheFormat format>
struct CodedTile {
  PlainTile<uint8_t> bytes;
  const float* scales;  // [group][key]

  TREADLE_INLINE Vec read(int64_t key, size_t channel) const {
    return decode<format>(bytes.fetch(key, bytes_before(format, channel)),
                          scales[channel / cache_group * few_rows_key_tile + key]);
  }
};

// Works on blocks of `rows` rows, which share each load of a key or a value.
template <int rows>
class FewRows {
 public:
  explicit FewRows(const Task& task)
      : task_(task),
        blocks_(ceil_div(task.tile.rows, rows)),
        head_dim_(round_up(task.problem.head_dim, lanes)),
        value_dim_(round_up(task.problem.value_dim, lanes)),
        queries_(most_few_rows * head_dim_),
        sums_(most_few_rows * value_dim_),
        staged_(key_tile * std::max(head_dim_, value_dim_)) {}

  void run() {
    for (int row = 0; row < blocks_ * rows; ++row)
      task_.read_query(row, &queries_[row * head_dim_]);
    std::fill_n(sums_.data(), value_dim_ * blocks_ * rows, 0.0F);
    std::array<Softmax<rows>, most_blocks> softmaxes;
    for (int block = 0; block < blocks_; ++block) {
      softmaxes[block] = task_.start_softmax<rows>(block * rows);
    }

    const CpuTile& tile = task_.tile;
    for (int first_key = tile.key_begin; first_key < tile.key_end; first_key += key_tile) {
      const int keys = std::min(key_tile, tile.key_end - first_key);
      const KeyRange range{first_key, first_key + keys};
      if (task_.has_score_options && task_.visible(0, tile.rows, range).empty()) continue;
      for_each_block(task_.keys, range,
                     [&](int block, const auto& key_rows) { score(block, key_rows, keys); });
      for (int block = 0; block < blocks_; ++block) {
        shrink_[block] = weigh(task_, block * rows, softmaxes[block], scores_[block], 1, range);
      }
      for_each_block(task_.values, range, [&](int block, const auto& value_rows) {
        add_values<widest>(block, value_rows, keys, 0);
      });
    }

    for (int row = 0; row < tile.rows; ++row) {
      const Softmax<rows>& softmax = softmaxes[row / rows];
      task_.finish(row, &sums_[row * value_dim_], softmax.maximum[row % rows],
                   softmax.sum[row % rows]);
    }
  }

 private:
  static constexpr int key_tile = few_rows_key_tile;
  static constexpr int keys_per_vector = Softmax<rows>::keys_per_vector;
  static constexpr int most_blocks = most_few_rows / rows;
  static constexpr int widest = std::min(8, registers / 2 / rows);  // vectors of channels at once

  // Calls `body(block, tile)`. The tile is a copy unless the source's own rows are dense.
  template <class Body>
  void for_each_block(const KeyRows& source, KeyRange keys, const Body& body) {
    const auto with_tile = [&](const auto& tile) {
      for (int block = 0; block < blocks_; ++block) body(block, tile);
    };
    std::array<const void*, 2 * key_tile> starts;
    if (!source.is_dense()) {
      const int64_t stride = round_up(source.channels(), lanes);
      source.stage(keys, staged_.data(), stride);
      for (int at = 0; at < key_tile; ++at) {
        starts[at] = starts[key_tile + at] = &staged_[std::min(at, keys.count() - 1) * stride];
      }
      return with_tile(PlainTile<float>{starts.data()});
    }

    const KeyRange both{keys.begin, std::min(keys.end + key_tile, task_.tile.key_end)};
    source.locate(both, starts.data());
    std::fill(starts.begin() + both.count(), starts.end(), starts[both.count() - 1]);
    if (source.format() == CacheFormat::plain) {
      return with_element(task_.problem.dtype, [&]<class Element>(Element) {
        with_tile(PlainTile<Element>{starts.data()});
      });
    }
    source.read_scales<key_tile>(keys, staged_.data());
    source.prefetch_scales({keys.end, both.end});
    with_format(source.format(), [&](auto format) {
      with_tile(CodedTile<format>{{starts.data()}, staged_.data()});
    });
  }

  // scores = q * k. Each lane of a vector of scores is the sum of one vector of products.
  template <class Tile>
  void score(int block, const Tile key_rows, int keys) {
    const int64_t head_dim = head_dim_;
    const float* queries = &queries_[head_dim * block * rows];
    for (int64_t first = 0; first < keys; first += keys_per_vector) {
      Vec products[lanes] = {};
      for (int64_t channel = 0; channel < head_dim; channel += lanes) {
        unroll<keys_per_vector>([&](auto i) TREADLE_INLINE_LAMBDA {
          const Vec key = key_rows.read(first + i, channel);
          unroll<rows>([&](auto row) TREADLE_INLINE_LAMBDA {
            Vec& product = products[i * rows + row];
            product = fma(key, load(queries + row * head_dim + channel), product);
          });
        });
      }
      scores_[block][first / keys_per_vector] = reduce_add_each(products);
    }
  }

  // sums = shrink * sums + weights * v, from `channel` on: `vectors` at a time, then fewer.
  template <int vectors, class Tile>
  void add_values(int block, const Tile value_rows, int keys, int64_t channel) {
    const auto* weights = reinterpret_cast<const float*>(scores_[block]);
    constexpr int width = vectors * lanes;
    for (; channel + width <= value_dim_; channel += width) {
      Vec added[rows][vectors] = {};
      for (int key = 0; key < keys; ++key) {
        unroll<vectors>([&](auto v) TREADLE_INLINE_LAMBDA {
          const Vec value = value_rows.read(key, channel + v * lanes);
          unroll<rows>([&](auto row) TREADLE_INLINE_LAMBDA {
            added[row][v] = fma(splat(weights[key * rows + row]), value, added[row][v]);
          });
        });
      }
      unroll<rows * vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
        const int row = at / vectors;
        float* sums = &sums_[(block * rows + row) * value_dim_ + channel + at % vectors * lanes];
        store(sums, fma(load(sums), splat(shrink_[block][row]), added[row][at % vectors]));
      });
    }
    if constexpr (vectors > 1) add_values<vectors / 2>(block, value_rows, keys, channel);
  }

  Vec scores_[most_blocks][key_tile / keys_per_vector];  // as floats, [block][key][row]
  Vec shrink_[most_blocks];
  const Task& task_;
  int blocks_;
  int64_t head_dim_;  // rounded up to whole vectors, as is value_dim_
  int64_t value_dim_;
  Scratch<float> queries_;
  Scratch<float> sums_;
  Scratch<float> staged_;  // a tile of rows that are not dense, or of scales
};

}  // namespace treadle::attention::TREADLE_ISA
