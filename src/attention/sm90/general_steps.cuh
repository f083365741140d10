// A consumer's work with any of the options that act on scores. Their code is long, so there is one
// kind of step, which every consumer takes for every tile of keys that the producer sends.
//
// The second product of a step cannot be issued until the first has nearly ended. Whatever needs no
// scores is done in that wait: dropout on the last weights, and reading the bias and the masks.
#pragma once

#include "attention/dropout.cuh"
#include "attention/scoring.cuh"
#include "attention/sm90/consumer.cuh"

namespace treadle::attention::sm90 {

template <class Element, Shape shape>
class GeneralSteps {
 public:
  __device__ GeneralSteps(const Arguments& arguments, Shared<shape>& shared, int warp)
      : my_(arguments, shared, warp),
        options_(arguments.schedule.problem().scores),
        scales_(arguments.scales) {}

  __device__ __forceinline__ void run() {
    my_.out.clear();
    my_.weights = {};
    const Tile* last = nullptr;
    while (true) {
      const Tile& tile = my_.receive_tile();
      const int steps = uniform(tile.steps);
      if (steps == 0) break;
      enter(tile);
#pragma unroll 1
      for (int index = 0; index < steps; ++index) step(tile, index, steps, last);
      last = &tile;
    }

    if (last != nullptr) {
      drop_weights();
      my_.start_values();
      my_.finish_values();
      finish(*last, my_.softmax);
    }
    my_.leave();
  }

 private:
  using Scores = cuda::Sums<shape.key_rows>;

  __device__ __forceinline__ void enter(const Tile& tile) {
    const Band band = tile.band(my_.warp_row());
    first_key_ = uniform(tile.first_key);
    clear_begin_ = uniform(band.key_begin(cuda::fragment_rows - 1));
    clear_end_ = uniform(band.key_end(0));
    strip_ = {.sequence = uniform(tile.batch),
              .head = uniform(tile.head),
              .first_query = uniform(tile.first_query) + my_.warp_row(),
              .queries = uniform(tile.queries.count) - my_.warp_row(),
              .keys = uniform(tile.first_key + tile.keys.count),
              .diagonal = uniform(tile.diagonal),
              .slope = tile.slope};
    my_.take_queries();
  }

  // A tile's first step multiplies the last weights of the tile before, and stores that one. The
  // block's very first has none, and multiplies for nothing: wgmma behind a branch is serialised.
  __device__ __forceinline__ void step(const Tile& tile, int index, int steps, const Tile* last) {
    Scores scores;
    my_.take_turn();
    my_.start_scores(scores);
    const KeyStep keys = my_.key_step();
    const int offset = keys.offset();
    drop_weights();
    weighed_ = {strip_.sequence, strip_.head, strip_.first_query, first_key_ + offset};
    const Scorer scorer(options_, scales_, strip_);
    const auto inputs = scorer.read<shape.key_rows>(weighed_.key, keys.blocks_differ());
    my_.start_values();
    my_.pass_turn();

    wait_for_product<1>(scores);
    my_.release_keys();
    if (index == (shape.queries_in_registers ? 0 : steps - 1)) my_.release_queries();
    scorer.apply(scores, inputs);
    if (offset < clear_begin_ || offset + shape.key_rows > clear_end_) {
      mask(scores, tile.band(my_.warp_row()), offset);
    }

    const Softmax before = my_.softmax;
    if (index == 0) my_.softmax.clear();
    RowValues corrections{1, 1};
    const bool raises = index == 0 || __any_sync(cuda::all_lanes, my_.softmax.is_outgrown_by(
                                                                      scores, scales_.softmax));
    if (raises) my_.softmax.raise_maxima(scores, scales_.softmax, corrections);
    my_.softmax.weigh(scores, scales_.softmax);

    my_.finish_values(index > 0 || last != nullptr);
    my_.weights.round_from(scores);
    if (raises) {
      if (index > 0) {
        my_.out.scale_rows(corrections);
      } else {
        if (last != nullptr) finish(*last, before);
        my_.out.clear();
        pin(my_.out);
      }
    }
  }

  __device__ __forceinline__ void drop_weights() {
    if (options_.dropout) drop(my_.weights, options_.dropout, weighed_);
  }

  __device__ __forceinline__ void finish(const Tile& tile, const Softmax& softmax) {
    RowValues factors;
    my_.finish_softmax(softmax, tile, factors);
    for (float& factor : factors) factor *= options_.dropout.factor;
    __syncwarp();
    my_.store_output(tile, factors);
  }

  Consumer<Element, shape> my_;
  const ScoreOptions& options_;
  const Scales& scales_;
  Strip strip_;
  int first_key_;    // of the tile, in its sequence
  int clear_begin_;  // the band hides from this warp none of the tile's keys between these
  int clear_end_;
  Corner weighed_{};  // where the weights lie
};

}  // namespace treadle::attention::sm90
