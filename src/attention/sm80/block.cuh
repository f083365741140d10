// A block that computes attention for one tile of one head's queries.
//
// All of its warps copy, and each computes for its own rows. With one stage, a step's values arrive
// while it multiplies by its keys, and the next keys while it multiplies by those values. With two,
// both arrive a step ahead, which saves a barrier.
#pragma once

#include "attention/dropout.cuh"
#include "attention/mask.cuh"
#include "attention/scoring.cuh"
#include "attention/sm80/block_scan.cuh"
#include "attention/sm80/loader.cuh"
#include "attention/sm80/output.cuh"
#include "attention/softmax.cuh"
#include "cuda/mma.cuh"
#include "cuda/parked.cuh"

namespace treadle::attention::sm80 {

template <class Element, Shape shape>
class Block {
 public:
  __device__ Block(const Arguments& arguments, Shared<shape>& shared, const Work& work)
      : arguments_(arguments),
        options_(arguments.problem.scores),
        shared_(shared),
        loader_(arguments, shared, work),
        work_(work),
        clear_begin_(work.tile.band.key_begin(work.tile.live - 1)),
        clear_end_(work.tile.band.key_end(0)) {}

  __device__ __forceinline__ void run() {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      out_[strip].clear();
      softmax_[strip].clear();
    }

    // The options read whole tiles fastest. Without them, no key before the first is worth a
    // thought.
    KeyTile keys =
        shown_from(shape.general ? loader_.key_begin() & -key_rows : loader_.key_begin());
    if (keys.first < loader_.key_end()) start(keys.first);
#pragma unroll 1
    for (int stage = 0; keys.first < loader_.key_end(); stage ^= shape.stages - 1) {
      const KeyTile next = shown_from(keys.first + key_rows);
      step(keys, next.first, stage);
      keys = next;
    }
    finish();
  }

 private:
  static constexpr int strips = shape.strips;
  static constexpr int key_rows = shape.key_rows;
  static_assert(!shape.general || (strips == 1 && key_rows % quad_span == 0));

  using Scores = cuda::Sums<key_rows>[strips];

  __device__ __forceinline__ void start(int key) {
    loader_.copy_queries(work_.get());
    loader_.slide(key);
    loader_.copy_keys(key, 0);
    if constexpr (shape.stages == 2) loader_.copy_values(key, 0);

    if constexpr (shape.queries_in_registers) {
      cuda::finish_copies();
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        load_operand(queries_[strip], shared_.queries, first_row(strip));
      }
    }
  }

  __device__ __forceinline__ void step(KeyTile keys, int next_key, int stage) {
    const bool has_next = next_key < loader_.key_end();
    Scores scores;
    cuda::finish_copies();
    if constexpr (shape.stages == 1) {
      loader_.copy_values(keys.first, stage);
      score(scores, keys, stage);
      cuda::finish_copies();
      loader_.slide(next_key - keys.first);
      if (has_next) loader_.copy_keys(next_key, stage);
    } else {
      loader_.slide(next_key - keys.first);
      if (has_next) {
        loader_.copy_keys(next_key, stage ^ 1);
        loader_.copy_values(next_key, stage ^ 1);
      }
      score(scores, keys, stage);
    }
    if constexpr (shape.general) {
      add_kept_values(scores[0], keys.first, stage);
    } else {
      add_values(scores, stage);
    }
  }

  // scores = mask(options(q k^T)), and maxima that are fit for them.
  __device__ __forceinline__ void score(Scores& scores, KeyTile keys, int stage) {
    const cuda::Squares stored(shared_.queries, first_row(0));
    const auto queries = [&](int strip, int channel) {
      return shape.queries_in_registers
                 ? square_of(queries_[strip], channel)
                 : stored.template load<Element>(strip * cuda::fragment_rows, channel);
    };
#pragma unroll
    for (auto& sums : scores) sums.clear();
    cuda::add_product<Element, cuda::Right::transposed>(scores, queries, shared_.keys[stage]);

    if constexpr (shape.general) {
      const Scorer scorer(options_, arguments_.scales, own_strip());
      scorer.apply(scores[0], scorer.read<key_rows>(keys.first, keys.blocks_differ));
    }
    if (keys.first < clear_begin_ || keys.first + key_rows > clear_end_) {
      const Band band = work_.get().tile.band;
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        mask(scores[strip], band.from(first_row(strip)), keys.first);
      }
    }

    bool is_outgrown = false;
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      is_outgrown |= softmax_[strip].is_outgrown_by(scores[strip], scale());
    }
    if (__any_sync(cuda::all_lanes, is_outgrown)) {
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        RowValues corrections;
        softmax_[strip].raise_maxima(scores[strip], scale(), corrections);
        out_[strip].scale_rows(corrections);
      }
    }
  }

  // out += exp(scores) v, 16 keys at a time, so that exponentials run beside earlier keys'
  // products.
  __device__ __forceinline__ void add_values(const Scores& scores, int stage) {
    RowValues offsets[strips];
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      softmax_[strip].find_offsets(scale(), offsets[strip]);
    }
    const auto weights = [&](int strip, int key) {
      auto square = square_of(scores[strip], key);
      softmax_[strip].weigh_part(square, scale(), offsets[strip]);
      cuda::Square<Element> rounded;
      rounded.round_from(square);
      return rounded;
    };
    cuda::add_product<Element, cuda::Right::as_is>(out_, weights, shared_.values[stage]);
  }

  // out += dropout(exp(scores)) v
  __device__ __forceinline__ void add_kept_values(cuda::Sums<key_rows>& scores, int key,
                                                  int stage) {
    cuda::Operand<Element, key_rows> kept;
    softmax_[0].weigh(scores, scale());
    kept.round_from(scores);
    if (options_.dropout) {
      const Strip strip = own_strip();
      const Corner corner{strip.sequence, strip.head, strip.first_query, key};
      if (options_.dropout.k_offset % Dropout::span == 0) {
        drop(kept, options_.dropout, corner);
      } else {
        drop_singly(kept, options_.dropout, corner);
      }
    }
    const auto weights = [&](int /*strip*/, int first) { return square_of(kept, first); };
    cuda::add_product<Element, cuda::Right::as_is>(out_, weights, shared_.values[stage]);
  }

  __device__ __forceinline__ void finish() {
    const Work work = work_.get();
    const Output<Element, shape> output(arguments_, work);
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      RowValues factors;
      RowValues lse;
      softmax_[strip].finish(scale(), work.sink, factors, lse);
      if constexpr (shape.general) {
        for (float& factor : factors) factor *= options_.dropout.factor;
      }
      out_[strip].scale_rows(factors);
      output.store(out_[strip], lse, first_row(strip));
    }
    output.fill_padding();
  }

  __device__ __forceinline__ KeyTile shown_from(int key) {
    if (!shape.general || !options_.block_mask) return {key};
    const Work work = work_.get();
    return scan_.find(options_.block_mask, work.tile, work.head, key, loader_.key_end());
  }

  __device__ __forceinline__ Strip own_strip() const {
    const Work work = work_.get();
    return {.sequence = work.tile.batch,
            .head = work.head,
            .first_query = work.tile.first_query + first_row(0),
            .queries = work.tile.live - first_row(0),
            .keys = work.tile.keys.count,
            .diagonal = work.tile.diagonal,
            .slope = work.slope};
  }

  // Of one of this warp's strips, in the tile.
  __device__ __forceinline__ static int first_row(int strip) {
    return threadIdx.x / cuda::warp_size * shape.warp_rows() + strip * cuda::fragment_rows;
  }

  __device__ __forceinline__ float scale() const { return arguments_.scales.softmax; }

  const Arguments& arguments_;
  const ScoreOptions& options_;
  Shared<shape>& shared_;
  Loader<shape> loader_;
  const cuda::Parked<Work> work_;
  const int clear_begin_;  // the band hides none of these keys from any query of the tile
  const int clear_end_;
  BlockScan<key_rows> scan_;

  cuda::Operand<Element, shape.head_dim> queries_[strips];
  cuda::Sums<shape.value_dim> out_[strips];
  Softmax softmax_[strips];
};

}  // namespace treadle::attention::sm80
