// A consumer's work when scores need nothing but a scale and the band's mask. The steps of
// successive tiles form one unbroken chain.
#pragma once

#include "attention/mask.cuh"
#include "attention/sm90/consumer.cuh"

namespace treadle::attention::sm90 {

template <class Element, Shape shape>
class PlainSteps {
 public:
  __device__ PlainSteps(const Arguments& arguments, Shared<shape>& shared, int warp)
      : my_(arguments, shared, warp), scale_(arguments.scales.softmax) {}

  __device__ __forceinline__ void run() {
    receive_tile();
    while (block_steps() > 0) {
      if (steps_ == 0) {
        my_.skip_queries();
        my_.skip_steps(block_steps());
        receive_tile();
        continue;
      }

      // The chain ends where this warpgroup leaves out some of its block's steps, or has no next
      // tile.
      int step = steps_before_window();
      my_.skip_steps(step);
      first_step(step);
      const Tile* last = nullptr;
      int unneeded = 0;
      while (true) {
#pragma unroll 1
        while (++step < steps_) middle_step(step);
        if (!shape.queries_in_registers) my_.release_queries();
        last = tile_;
        unneeded = block_steps() - steps_;
        if (unneeded > 0) break;
        receive_tile();
        if (steps_ == 0 || steps_before_window() > 0) break;
        bridging_step(*last);
        step = 0;
      }
      last_step(*last);
      if (unneeded > 0) {
        my_.skip_steps(unneeded);
        receive_tile();
      }
    }
    my_.leave();
  }

 private:
  using Scores = cuda::Sums<shape.key_rows>;

  __device__ __forceinline__ void first_step(int step) {
    Scores scores;
    my_.take_queries();
    my_.take_turn();
    my_.start_scores(scores);
    my_.pass_turn();

    finish_scores<0>(scores, step);
    my_.release_keys();
    if (shape.queries_in_registers) my_.release_queries();
    my_.softmax.start(scores, scale_);
    my_.weights.round_from(scores);
    my_.out.clear();
  }

  // Bets that the maxima so far will do, and computes the scores again if they do not.
  __device__ __forceinline__ void middle_step(int step) {
    Scores scores;
    RowValues sums;
    start_products(scores);

    finish_scores<1>(scores, step);
    const bool fits = my_.softmax.template try_old_maxima<Element>(scores, scale_, sums);
    my_.finish_values();
    my_.weights.round_from(scores);
    pin(my_.weights);

    if (__builtin_expect(my_.all_agree(fits), 1)) {
      my_.softmax.accept(sums);
    } else {
      RowValues corrections;
      my_.start_scores(scores);
      finish_scores<0>(scores, step);
      my_.softmax.update(scores, scale_, corrections);
      my_.weights.round_from(scores);
      my_.out.scale_rows(corrections);
    }
    my_.release_keys();
  }

  // The last step of `ending` and the first of the next tile, in one.
  __device__ __forceinline__ void bridging_step(const Tile& ending) {
    Scores scores;
    RowValues factors;
    my_.take_queries();
    start_products(scores);
    my_.finish_softmax(my_.softmax, ending, factors);

    finish_scores<1>(scores, 0);
    my_.release_keys();
    if (shape.queries_in_registers) my_.release_queries();
    my_.softmax.start(scores, scale_);
    my_.finish_values();
    my_.weights.round_from(scores);
    my_.store_output(ending, factors);
    my_.out.clear();
  }

  __device__ __forceinline__ void last_step(const Tile& ending) {
    RowValues factors;
    my_.start_values();
    my_.finish_softmax(my_.softmax, ending, factors);
    my_.finish_values();
    my_.store_output(ending, factors);
  }

  __device__ __forceinline__ void start_products(Scores& scores) {
    my_.take_turn();
    my_.start_scores(scores);
    my_.start_values();
    my_.pass_turn();
  }

  template <int later_products>
  __device__ __forceinline__ void finish_scores(Scores& scores, int step) {
    wait_for_product<later_products>(scores);
    if (step >= clear_end_ || step < clear_begin_) {
      const Band band = tile_->band(my_.warp_row());
      if (step >= clear_end_) mask<Edges::end>(scores, band, step * shape.key_rows);
      if (step < clear_begin_) mask<Edges::begin>(scores, band, step * shape.key_rows);
    }
  }

  // None when the work has ended.
  __device__ __forceinline__ int block_steps() const { return uniform(tile_->steps); }

  // The tile's first steps, of which none of this warpgroup's queries sees a key.
  __device__ __forceinline__ int steps_before_window() const {
    if (shape.query_rows() <= shape.key_rows || clear_begin_ == 0) return 0;
    const unsigned first_key = tile_->band(my_.group_row()).key_begin(0);
    return uniform(min(static_cast<int>(first_key / shape.key_rows), steps_ - 1));
  }

  __device__ __forceinline__ void receive_tile() {
    constexpr unsigned key_rows = shape.key_rows;
    const Tile& tile = my_.receive_tile();
    const int end_row = min(my_.group_row() + wgmma_rows, tile.queries.count);
    const Band band = tile.band(my_.warp_row());
    tile_ = &tile;
    steps_ = uniform(my_.group_row() < end_row ? tile.steps_before(end_row, key_rows) : 0);
    clear_begin_ = uniform(ceil_div(band.key_begin(cuda::fragment_rows - 1), key_rows));
    clear_end_ = uniform(band.key_end(0) / key_rows);
  }

  Consumer<Element, shape> my_;
  const float scale_;
  const Tile* tile_;
  int steps_;        // those that this warpgroup needs
  int clear_begin_;  // in the steps from this up to `clear_end_`, this warp sees every key
  int clear_end_;
};

}  // namespace treadle::attention::sm90
