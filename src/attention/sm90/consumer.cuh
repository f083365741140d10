// What a warpgroup does to compute attention for 64 queries of each of its block's tiles.
//
// A step multiplies the queries with one tile of keys and, right behind that, the last step's
// weights with their values. The softmax then runs while the tensor cores work on that second
// product and on the other consumers'. plain_steps.cuh and general_steps.cuh put the steps
// together.
#pragma once

#include "attention/sm90/block.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention::sm90 {

template <class Element, Shape shape>
class Consumer {
 public:
  using Scores = cuda::Sums<shape.key_rows>;

  __device__ Consumer(const Arguments& arguments, Shared<shape>& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        group_(warp / warps_per_group),
        turns_(group_) {}

  // The first of a tile's rows that belong to this warpgroup, and to this warp.
  __device__ __forceinline__ int group_row() const { return group_ * wgmma_rows; }
  __device__ __forceinline__ int warp_row() const { return warp_ * cuda::fragment_rows; }

  __device__ __forceinline__ const Tile& receive_tile() { return shared_.mailbox.receive(mail_); }

  __device__ __forceinline__ void take_queries() {
    shared_.query_pipelines[group_].wait(query_at_);
    if constexpr (shape.queries_in_registers) {
      load_operand(queries_, shared_.queries[group_][query_at_.stage()], warp_row() % wgmma_rows);
    }
  }

  // After a tile's last scores, or its first if the queries are in registers.
  __device__ __forceinline__ void release_queries() {
    shared_.query_pipelines[group_].release(query_at_);
  }

  __device__ __forceinline__ void skip_queries() {
    shared_.query_pipelines[group_].wait(query_at_);
    release_queries();
  }

  // Waits for the step's keys, and then for this warpgroup's turn at the tensor cores.
  __device__ __forceinline__ void take_turn() {
    shared_.key_pipeline.wait(key_at_);
    turns_.take();
  }

  __device__ __forceinline__ void pass_turn() { turns_.pass(); }

  // Between `take_turn` and `release_keys`, in a general kernel. Only the lane that will
  // release the stage reads it.
  __device__ __forceinline__ KeyStep key_step() const {
    const int word = lane_index() == 0 ? shared_.key_steps[key_at_.stage()].word : 0;
    return {uniform(word)};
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

  __device__ __forceinline__ void release_keys() { shared_.key_pipeline.release(key_at_); }

  // Starts out += weights * values.
  __device__ __forceinline__ void start_values() {
    shared_.value_pipeline.wait(value_at_);
    pin(out);
    begin_products();
    start_adding_product(out, weights, shared_.values[value_at_.stage()]);
  }

  __device__ __forceinline__ void finish_values(bool releases = true) {
    wait_for_product<0>(out);
    if (releases) shared_.value_pipeline.release(value_at_);
  }

  // Keeps the rings and the turns going for the other consumers.
  __device__ __forceinline__ void skip_steps(int count) {
#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      take_turn();
      pass_turn();
      release_keys();
      shared_.value_pipeline.wait(value_at_);
      shared_.value_pipeline.release(value_at_);
    }
  }

  // Whether it holds in the whole warpgroup. The named barriers follow those of the turns.
  __device__ __forceinline__ bool all_agree(bool condition) const {
    return all_in_warpgroup(condition, shape.consumers == 1 ? 1 : 1 + shape.consumers + group_);
  }

  // Stores the log-sum-exps, and gives the factors that normalise the output.
  __device__ __forceinline__ void finish_softmax(const Softmax& sums, const Tile& tile,
                                                 RowValues& factors) {
    RowValues lse;
    sums.finish(arguments_.scales.softmax, tile.sink, factors, lse);
    const View& view = arguments_.schedule.problem().lse;
    if (view.data == nullptr) return;
    const int own = cuda::lane_in_quad();
    const int row = warp_row() + cuda::fragment_row(own);
    if (own < cuda::rows_per_lane && row < tile.queries.count) {
      *view.at<float>(tile.batch, tile.queries.first + row, tile.head) = own == 0 ? lse[0] : lse[1];
    }
  }

  __device__ __forceinline__ void store_output(const Tile& tile, const RowValues& factors) {
    const Problem& problem = arguments_.schedule.problem();
    const Box box = box_of(tile.batch, tile.head, tile.queries, warp_row(), cuda::fragment_rows);
    out.scale_rows(factors);
    if (shape.general && problem.out_dtype == DType::float32) {
      cuda::store_rows(out, problem.out.at<float>(box.batch, box.first, box.head),
                       problem.out.row_stride, box.count, problem.value_dim);
    } else {
      cuda::Operand<Element, shape.value_dim> rounded;
      rounded.round_from(out);
      if constexpr (shape.staged_output) {
        store_fragment(rounded, shared_.outputs[warp_], arguments_.out, box);
      } else {
        cuda::store_rows(rounded, problem.out.at<Element>(box.batch, box.first, box.head),
                         problem.out.row_stride, box.count, problem.value_dim);
      }
    }
    // Otherwise ptxas takes the whole loop for divergent, and keeps nothing in uniform registers.
    __syncwarp();
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void leave() {
    if (shape.staged_output) wait_for_store();
  }

  Softmax softmax;
  cuda::Operand<Element, shape.key_rows> weights;
  cuda::Sums<shape.value_dim> out;

 private:
  const Arguments& arguments_;
  Shared<shape>& shared_;
  const int warp_;   // among the block's consumers
  const int group_;  // likewise
  const Turns<shape.turns ? shape.consumers : 1> turns_;

  Mailbox::Position mail_;
  Cursor<shape.query_stages> query_at_;
  Cursor<shape.stages> key_at_;
  Cursor<shape.stages> value_at_;
  cuda::Operand<Element, shape.head_dim> queries_;
};

}  // namespace treadle::attention::sm90
