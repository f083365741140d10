// A consumer's work with any of the options that act on scores. Their code is long, so there is one
// kind of step, which every consumer takes for every tile of keys that the producer sends.
#pragma once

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
      my_.take_queries();
#pragma unroll 1
      for (int index = 0; index < steps; ++index) step(tile, index, steps, last);
      last = &tile;
    }

    if (last != nullptr) {
      RowValues factors;
      my_.start_values();
      finish_softmax(*last, factors);
      my_.finish_values();
      my_.store_output(*last, factors);
    }
    my_.leave();
  }

 private:
  using Scores = cuda::Sums<shape.key_rows>;

  // A tile's first step multiplies the last weights of the tile before, and stores that one. The
  // block's very first has none, and multiplies for nothing: wgmma behind a branch is serialised.
  __device__ __forceinline__ void step(const Tile& tile, int index, int steps, const Tile* last) {
    const bool has_weights = index > 0 || last != nullptr;
    const bool ends_last = index == 0 && last != nullptr;
    Scores scores;
    RowValues factors;
    RowValues corrections;

    my_.take_turn();
    my_.start_scores(scores);
    my_.start_values();
    my_.pass_turn();
    const Scorer scorer(options_, scales_, strip_of(tile));
    const KeyStep keys = my_.key_step();
    const int offset = uniform(keys.offset);
    const int first_key = uniform(tile.first_key) + offset;
    scorer.prefetch<shape.key_rows>(first_key + shape.key_rows);
    if (ends_last) finish_softmax(*last, factors);
    if (index == 0) my_.softmax.clear();
    const auto bias = scorer.read_ahead<shape.key_rows>(first_key);

    wait_for_product<1>(scores);
    const bool blocks_differ = uniform(keys.blocks_differ) != 0;
    __syncwarp();  // one lane releases what all have read
    my_.release_operands(index == 0, index == steps - 1);
    scorer.apply(scores, bias, first_key, blocks_differ);
    const Band band = tile.band(my_.warp_row());
    if (uniform(band.key_begin(cuda::fragment_rows - 1) > offset ||
                band.key_end(0) < offset + shape.key_rows)) {
      mask(scores, band, offset);
    }
    my_.softmax.update(scores, scales_.softmax, corrections);

    my_.finish_values(has_weights);
    my_.weights.round_from(scores);
    if (index > 0) my_.out.scale_rows(corrections);
    scorer.drop(my_.weights, first_key);
    if (ends_last) my_.store_output(*last, factors);
    if (index == 0) my_.out.clear();
  }

  __device__ __forceinline__ void finish_softmax(const Tile& tile, RowValues& factors) {
    my_.finish_softmax(tile, factors);
    for (float& factor : factors) factor *= options_.dropout.factor;
    __syncwarp();
  }

  __device__ __forceinline__ Strip strip_of(const Tile& tile) const {
    return {.sequence = uniform(tile.batch),
            .head = uniform(tile.head),
            .first_query = uniform(tile.first_query) + my_.warp_row(),
            .queries = uniform(tile.queries.count) - my_.warp_row(),
            .keys = uniform(tile.first_key + tile.keys.count),
            .diagonal = uniform(tile.diagonal),
            .slope = tile.slope};
  }

  Consumer<Element, shape> my_;
  const ScoreOptions& options_;
  const Scales& scales_;
};

}  // namespace treadle::attention::sm90
