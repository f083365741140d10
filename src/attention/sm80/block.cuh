// A block that computes attention for one tile of one head's queries.
//
// All of its warps copy, and each computes for its own rows. With one stage, a step's values arrive
// while it multiplies by its keys, and the next keys while it multiplies by those values. With two,
// both arrive a step ahead, which saves a barrier.
#pragma once

#include "attention/cuda/slots.h"
#include "attention/sm80/output.cuh"
#include "attention/sm80/plan.h"
#include "attention/softmax.cuh"
#include "cuda/copy.cuh"
#include "cuda/mma.cuh"
#include "cuda/parked.cuh"

namespace treadle::attention::sm80 {

struct Arguments {
  Problem problem;
  Jobs jobs;
  InChunks in_chunks;
  unsigned group_size;
  float scale;  // includes log2(e)
  Fault* fault;
};

template <Shape shape>
struct Shared {
  using Queries = cuda::SwizzledTile<shape.query_rows(), shape.head_dim>;
  using Keys = cuda::SwizzledTile<shape.key_rows, shape.head_dim>;
  using Values = cuda::SwizzledTile<shape.key_rows, shape.value_dim>;

  Queries queries;
  Keys keys[shape.stages];
  Values values[shape.stages];
};

template <class Element, Shape shape>
class Block {
 public:
  __device__ Block(const Arguments& arguments, Shared<shape>& shared, const Work& work)
      : arguments_(arguments),
        problem_(arguments.problem),
        shared_(shared),
        work_(work),
        key_begin_(work.tile.band.key_begin(0)),
        key_end_(work.tile.live > 0 ? work.tile.band.key_end(work.tile.live - 1) : 0),
        clear_end_(work.tile.band.key_end(0)),
        query_reader_(problem_.q.at<uint16_t>(work.tile.batch, work.tile.queries.first, work.head),
                      problem_.q.row_stride, problem_.head_dim),
        keys_(key_reader<Keys>(work, problem_.k, 0, problem_.head_dim)),
        values_(key_reader<Values>(work, problem_.v, work.first_channel, problem_.value_dim)),
        live_(work.tile.live) {}

  __device__ __forceinline__ void run() {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      out_[strip].clear();
      softmax_[strip].clear();
    }

    int key = key_begin_;
    if (key < key_end_) start(key);
#pragma unroll 1
    for (int stage = 0; key < key_end_; stage ^= shape.stages - 1) {
      const int next_key = key + key_rows;
      step(key, next_key, stage);
      key = next_key;
    }

    const Output<Element, shape> output(problem_, work_.get(), arguments_.in_chunks.out);
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      RowValues factors;
      RowValues lse;
      softmax_[strip].finish(factors, lse);
      out_[strip].scale_rows(factors);
      output.store(out_[strip], lse, first_row(strip));
    }
    output.fill_padding();
  }

 private:
  static constexpr int strips = shape.strips;
  static constexpr int key_rows = shape.key_rows;

  using Queries = typename Shared<shape>::Queries;
  using Keys = typename Shared<shape>::Keys;
  using Values = typename Shared<shape>::Values;

  template <class Tile>
  using Reader = cuda::TileReader<shape.threads(), Tile>;

  struct Scores {
    cuda::Sums<key_rows> sums[strips];
    float scales[strips];  // what they have yet to be multiplied by
  };

  __device__ __forceinline__ void start(int key) {
    copy(shared_.queries, query_reader_, {0, live_}, arguments_.in_chunks.q, problem_.q);
    slide(key);
    copy_keys(key, 0);
    if constexpr (shape.stages == 2) copy_values(key, 0);

    if constexpr (shape.queries_in_registers) {
      cuda::finish_copies();
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        load_operand(queries_[strip], shared_.queries, first_row(strip));
      }
    }
  }

  __device__ __forceinline__ void step(int key, int next_key, int stage) {
    Scores scores;
    cuda::finish_copies();
    if constexpr (shape.stages == 1) {
      copy_values(key, stage);
      score(scores, key, stage);
      cuda::finish_copies();
      slide(next_key - key);
      if (next_key < key_end_) copy_keys(next_key, stage);
    } else {
      slide(next_key - key);
      if (next_key < key_end_) {
        copy_keys(next_key, stage ^ 1);
        copy_values(next_key, stage ^ 1);
      }
      score(scores, key, stage);
    }
    add_values(scores, stage);
  }

  // scores = mask(q k^T), and maxima that are fit for them.
  __device__ __forceinline__ void score(Scores& scores, int key, int stage) {
#pragma unroll
    for (auto& sums : scores.sums) sums.clear();
    const cuda::Squares stored(shared_.queries, first_row(0));
    const auto queries = [&](int strip, int channel) {
      if (shape.queries_in_registers) return square_of(queries_[strip], channel);
      return stored.template load<Element>(strip * cuda::fragment_rows, channel);
    };
    cuda::add_product<Element, cuda::Right::transposed>(scores.sums, queries, shared_.keys[stage]);

    if constexpr (shape.general) {
#pragma unroll
      for (auto& sums : scores.sums) sums.scale_rows({arguments_.scale, arguments_.scale});
    }
    if (key + key_rows > clear_end_) {
      const Band band = work_.get().tile.band;
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        mask(scores.sums[strip], band.from(first_row(strip)), key);
      }
    }

    bool is_outgrown = false;
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      scores.scales[strip] = shape.general ? 1 : arguments_.scale;
      is_outgrown |= softmax_[strip].is_outgrown_by(scores.sums[strip], scores.scales[strip]);
    }
    if (__any_sync(cuda::all_lanes, is_outgrown)) {
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        RowValues corrections;
        softmax_[strip].raise_maxima(scores.sums[strip], scores.scales[strip], corrections);
        out_[strip].scale_rows(corrections);
      }
    }
  }

  // out += exp(scores) v. With no branch between, later exponentials run beside earlier products.
  __device__ __forceinline__ void add_values(Scores& scores, int stage) {
    const auto weights = [&](int strip, int key) {
      auto square = square_of(scores.sums[strip], key);
      softmax_[strip].weigh(square, scores.scales[strip]);
      cuda::Square<Element> rounded;
      rounded.round_from(square);
      return rounded;
    };
    cuda::add_product<Element, cuda::Right::as_is>(out_, weights, shared_.values[stage]);
  }

  __device__ __forceinline__ int first_row(int strip) const {
    return threadIdx.x / cuda::warp_size * shape.warp_rows() + strip * cuda::fragment_rows;
  }

  template <class Tile>
  __device__ __forceinline__ Reader<Tile> key_reader(const Work& work, const View& view,
                                                     int first_channel, int channels) const {
    const int kv_head = work.head / arguments_.group_size;
    const uint16_t* first = view.at<uint16_t>(work.tile.batch, work.tile.keys.first, kv_head);
    return {first + first_channel * view.channel_stride, view.row_stride, channels - first_channel};
  }

  __device__ __forceinline__ void slide(int rows) {
    keys_.slide(rows);
    values_.slide(rows);
  }

  __device__ __forceinline__ void copy_keys(int key, int stage) {
    copy(shared_.keys[stage], keys_, rows_from(key), arguments_.in_chunks.k, problem_.k);
  }

  __device__ __forceinline__ void copy_values(int key, int stage) {
    copy(shared_.values[stage], values_, rows_from(key), arguments_.in_chunks.v, problem_.v);
  }

  // Keys that no query sees are never read: they may hold NaN.
  __device__ __forceinline__ cuda::RowRange rows_from(int key) const {
    return {shape.general ? key_begin_ - key : 0, key_end_ - key};
  }

  template <class Tile>
  __device__ __forceinline__ static void copy(Tile& tile, const Reader<Tile>& reader,
                                              cuda::RowRange rows, bool in_chunks,
                                              const View& view) {
    if (!shape.general || in_chunks) {
      reader.start_copy(tile, rows);
    } else {
      reader.gather(tile, rows, view.channel_stride);
    }
  }

  const Arguments& arguments_;
  const Problem& problem_;
  Shared<shape>& shared_;
  const cuda::Parked<Work> work_;
  const int key_begin_;  // the tile's queries see no key outside these
  const int key_end_;
  const int clear_end_;

  Reader<Queries> query_reader_;
  Reader<Keys> keys_;
  Reader<Values> values_;
  int live_;
  cuda::Operand<Element, shape.head_dim> queries_[strips];
  cuda::Sums<shape.value_dim> out_[strips];
  Softmax softmax_[strips];
};

}  // namespace treadle::attention::sm80
