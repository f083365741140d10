// A warpgroup that computes attention for 64 queries of each of its block's tiles.
//
// A step multiplies the queries with one tile of keys and, right behind that, the last step's
// weights with their values. The softmax then runs while the tensor cores work on that second
// product and on the other consumers'. The steps of successive tiles form one unbroken chain.
#pragma once

#include "attention/sm90/block.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention::sm90 {

template <class Element, Shape shape>
class Consumer {
 public:
  __device__ Consumer(const Arguments& arguments, Shared<shape>& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        group_(warp / warps_per_group),
        turns_(group_) {}

  __device__ __forceinline__ void run() {
    receive_tile();
    while (block_steps_ > 0) {
      if (steps_ == 0) {
        wait_for_queries();
        release_queries();
        skip_steps(block_steps_);
        receive_tile();
        continue;
      }

      // The chain ends where this warpgroup has fewer steps than its block, or no next tile.
      first_step();
      const Tile* last = nullptr;
      int unneeded = 0;
      while (true) {
#pragma unroll 1
        for (int step = 1; step < steps_; ++step) middle_step(step);
        last = tile_;
        unneeded = block_steps_ - steps_;
        if (unneeded > 0) break;
        receive_tile();
        if (steps_ == 0) break;
        bridging_step(*last);
      }
      last_step(*last);
      if (unneeded > 0) {
        skip_steps(unneeded);
        receive_tile();
      }
    }
    if (shape.staged_output) wait_for_store();
  }

 private:
  using Scores = cuda::Sums<shape.key_rows>;

  __device__ __forceinline__ void first_step() {
    Scores scores;
    take_queries();
    wait_for_keys();
    turns_.take();
    start_scores(scores);
    turns_.pass();

    finish_scores<0>(scores, 0);
    release_operands(0);
    softmax_.start(scores, arguments_.scale);
    weights_.round_from(scores);
    out_.clear();
  }

  // Bets that the maxima so far will do, and computes the scores again if they do not.
  __device__ __forceinline__ void middle_step(int step) {
    Scores scores;
    RowValues sums;
    start_both(scores);

    finish_scores<1>(scores, step);
    const bool fits = softmax_.try_old_maxima<Element>(scores, arguments_.scale, sums);
    finish_values();
    weights_.round_from(scores);
    pin(weights_);

    if (__builtin_expect(all_in_warpgroup(fits, vote_barrier()), 1)) {
      softmax_.accept(sums);
    } else {
      RowValues corrections;
      start_scores(scores);
      finish_scores<0>(scores, step);
      softmax_.update(scores, arguments_.scale, corrections);
      weights_.round_from(scores);
      out_.scale_rows(corrections);
    }
    release_operands(step);
  }

  // The last step of `ending` and the first of the next tile, in one.
  __device__ __forceinline__ void bridging_step(const Tile& ending) {
    Scores scores;
    RowValues factors;
    take_queries();
    start_both(scores);
    finish_softmax(ending, factors);

    finish_scores<1>(scores, 0);
    release_operands(0);
    softmax_.start(scores, arguments_.scale);
    finish_values();
    weights_.round_from(scores);
    store_output(ending, factors);
    out_.clear();
  }

  __device__ __forceinline__ void last_step(const Tile& ending) {
    RowValues factors;
    start_values();
    finish_softmax(ending, factors);
    finish_values();
    store_output(ending, factors);
  }

  // Keeps the rings and the turns going for the other consumers.
  __device__ __forceinline__ void skip_steps(int count) {
#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      wait_for_keys();
      turns_.take();
      turns_.pass();
      shared_.key_pipeline.release(key_at_);
      shared_.value_pipeline.wait(value_at_);
      shared_.value_pipeline.release(value_at_);
    }
  }

  __device__ __forceinline__ void receive_tile() {
    tile_ = &shared_.mailbox.receive(mail_);
    const Tile tile = *tile_;
    const int first_row = group_ * wgmma_rows;
    const int end_row = min(first_row + wgmma_rows, tile.queries.count);
    block_steps_ = uniform(tile.exists() ? tile.steps(tile.queries.count, shape.key_rows) : 0);
    steps_ = uniform(first_row < end_row ? tile.steps(end_row, shape.key_rows) : 0);
    clear_steps_ = uniform(tile.band().key_end(warp_row()) / unsigned(shape.key_rows));
  }

  // The named barriers after those of the turns.
  __device__ __forceinline__ int vote_barrier() const {
    return shape.consumers == 1 ? 1 : 1 + shape.consumers + group_;
  }

  __device__ __forceinline__ int warp_row() const { return warp_ * cuda::fragment_rows; }

  __device__ __forceinline__ void wait_for_keys() { shared_.key_pipeline.wait(key_at_); }

  __device__ __forceinline__ void wait_for_queries() {
    shared_.query_pipelines[group_].wait(query_at_);
  }

  __device__ __forceinline__ void release_queries() {
    shared_.query_pipelines[group_].release(query_at_);
  }

  __device__ __forceinline__ void take_queries() {
    wait_for_queries();
    if constexpr (shape.queries_in_registers) {
      load_operand(queries_, shared_.queries[group_][query_at_.stage()], warp_row() % wgmma_rows);
    }
  }

  __device__ __forceinline__ void start_both(Scores& scores) {
    wait_for_keys();
    turns_.take();
    start_scores(scores);
    start_values();
    turns_.pass();
  }

  __device__ __forceinline__ void start_scores(Scores& scores) {
    const auto& keys = shared_.keys[key_at_.stage()];
    begin_products();
    if constexpr (shape.queries_in_registers) {
      start_product_transposed<Element>(scores, queries_, keys);
    } else {
      start_product_transposed<Element>(scores, shared_.queries[group_][query_at_.stage()], keys);
    }
  }

  template <int later_products>
  __device__ __forceinline__ void finish_scores(Scores& scores, int step) {
    wait_for_product<later_products>(scores);
    if (step >= clear_steps_) mask(scores, tile_->band(warp_row()), step * shape.key_rows);
  }

  __device__ __forceinline__ void release_operands(int step) {
    shared_.key_pipeline.release(key_at_);
    if (step == (shape.queries_in_registers ? 0 : steps_ - 1)) release_queries();
  }

  __device__ __forceinline__ void start_values() {
    shared_.value_pipeline.wait(value_at_);
    pin(out_);
    begin_products();
    start_adding_product(out_, weights_, shared_.values[value_at_.stage()]);
  }

  __device__ __forceinline__ void finish_values() {
    wait_for_product<0>(out_);
    shared_.value_pipeline.release(value_at_);
  }

  // Stores the log-sum-exps, and gives the factors that normalise the output.
  __device__ __forceinline__ void finish_softmax(const Tile& tile, RowValues& factors) {
    RowValues lse;
    softmax_.finish(factors, lse);
    const View& view = arguments_.schedule.problem().lse;
    if (view.data == nullptr) return;
    const int own = cuda::lane_in_quad();
    const int row = warp_row() + cuda::fragment_row(own);
    if (own < cuda::rows_per_lane && row < tile.queries.count) {
      *view.at<float>(tile.batch, tile.queries.first + row, tile.head) = own == 0 ? lse[0] : lse[1];
    }
  }

  __device__ __forceinline__ void store_output(const Tile& tile, const RowValues& factors) {
    cuda::Operand<Element, shape.head_dim> rounded;
    out_.scale_rows(factors);
    rounded.round_from(out_);
    const Box box = box_of(tile.batch, tile.head, tile.queries, warp_row(), cuda::fragment_rows);
    if constexpr (shape.staged_output) {
      store_fragment(rounded, shared_.outputs[warp_], arguments_.out, box);
    } else {
      const Problem& problem = arguments_.schedule.problem();
      cuda::store_rows(rounded, problem.out.at<Element>(box.batch, box.first, box.head),
                       problem.out.row_stride, box.count, problem.value_dim);
    }
    // Otherwise ptxas takes the whole loop for divergent, and keeps nothing in uniform registers.
    __syncwarp();
  }

  const Arguments& arguments_;
  Shared<shape>& shared_;
  const int warp_;   // among the block's consumers
  const int group_;  // likewise
  const Turns<shape.turns ? shape.consumers : 1> turns_;

  Mailbox::Position mail_;
  Cursor<shape.query_stages> query_at_;
  Cursor<shape.stages> key_at_;
  Cursor<shape.stages> value_at_;

  const Tile* tile_;
  int block_steps_;  // none when the work has ended
  int steps_;        // those that this warpgroup needs
  int clear_steps_;  // those in which this warp needs no mask

  cuda::Operand<Element, shape.head_dim> queries_;
  cuda::Operand<Element, shape.key_rows> weights_;
  cuda::Sums<shape.head_dim> out_;
  Softmax softmax_;
};

}  // namespace treadle::attention::sm90
