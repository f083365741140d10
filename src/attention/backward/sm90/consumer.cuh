// What a warpgroup does for 64 keys of each of its block's tiles. gradient.h has the arithmetic.
//
// Scores are computed transposed, with a row for each key. The weights and the scores' gradients
// then feed dv and dk from registers, and only dq needs them in shared memory.
#pragma once

#include "attention/backward/sm90/block.cuh"
#include "attention/backward/sm90/scores.cuh"

namespace treadle::attention::backward::sm90 {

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
    Cursor<Shared<shape>::tile_stages> tile_at;
    while (true) {
      shared_.tile_pipeline.wait(tile_at);
      const Tile& tile = shared_.tiles[tile_at.stage()];
      Step step{uniform(tile.first_query), 0, uniform(tile.steps)};
      if (step.left == 0) return;

      dk_.clear();
      dv_.clear();
      shared_.key_pipeline.wait(key_at_);
      shared_.value_pipeline.wait(value_at_);
#pragma unroll 1
      do {
        take_step(tile, step);
        step = Tile::after(step, uniform(tile.stride), arguments_.plan.heads);
      } while (step.left > 0);
      value_at_.advance();
      shared_.key_pipeline.release(key_at_);
      store_gradients(tile);
      shared_.tile_pipeline.release_as_thread(tile_at);
      __syncwarp();
    }
  }

 private:
  static constexpr int query_rows = shape.query_rows();
  using Scores = cuda::Sums<query_rows>;
  using Rounded = cuda::Operand<Element, query_rows>;
  using PieceSums = cuda::Sums<Panels::width>;

  // The first of this warp's rows, among the tile's keys and among its warpgroup's.
  __device__ __forceinline__ int warp_row() const { return warp_ * cuda::fragment_rows; }
  __device__ __forceinline__ int row_in_group() const { return warp_row() % wgmma_rows; }

  __device__ __forceinline__ void take_step(const Tile& tile, Step step) {
    const auto& keys = shared_.keys[key_at_.stage()];
    const auto& queries = shared_.queries[query_at_.stage()];
    const auto& d_out = shared_.d_outs[query_at_.stage()];
    const auto& terms = shared_.terms[query_at_.stage()];
    Scores scores, gradients;
    Rounded weights, d_scores;
    PieceSums dq;
    const bool masks = is_edge(tile, step);

    // scores = k q', and the weights' gradients = v d_out'
    shared_.query_pipeline.wait(query_at_);
    turns_.take();
    begin_products();
    start_product_transposed<Element>(scores, keys[group_], queries);
    start_product_transposed<Element>(gradients, shared_.values[group_], d_out);
    turns_.pass();

    // The weights, and the scores' gradients.
    GeneralScorer<query_rows> scorer(arguments_);
    if constexpr (shape.general) scorer.prepare(tile, step, warp_row());
    wait_for_product<1>(scores);
    if constexpr (shape.general) {
      wait_for_product<0>(gradients);
      scorer.apply(scores, gradients, terms);
    }
    if (masks) {
      mask_transposed(scores, tile.band(warp_row()), tile.keys.count - warp_row(), step.query);
    }
    weigh(scores, arguments_.scales.softmax, terms);
    wait_for_product<0>(gradients);
    shared_.value_pipeline.releases(value_at_).arrive_as_warp(step.left == 1);
    differentiate(gradients, scores, terms);
    weights.round_from(scores);
    d_scores.round_from(gradients);
    share(d_scores);
    if constexpr (shape.general) scorer.drop(weights);

    // dv += weights d_out, dk += d_scores q, and dq = d_scores' k
    turns_.take();
    start_adding(dv_, weights, d_out);
    start_adding(dk_, d_scores, queries);
    start_dq(dq);
    turns_.pass();
    wait_for_products<1>();
    shared_.query_pipeline.release_as_thread(query_at_);
    wait_for_product<0>(dq);
    hand_over(dq, tile, step);
    pin(dk_);
    pin(dv_);
  }

  // Whether some of the step's queries miss some of this warp's keys. No register is free to keep
  // any of this from step to step.
  __device__ __forceinline__ bool is_edge(const Tile& tile, Step step) const {
    constexpr int last = cuda::fragment_rows - 1;
    const Band band = tile.band(warp_row());
    const bool is_clear = (warp_row() + last < tile.keys.count) &
                          (band.key_begin(last) <= step.query) &
                          (step.query + query_rows <= band.key_end(0));
    return __any_sync(cuda::all_lanes, !is_clear);
  }

  __device__ __forceinline__ void share(const Rounded& d_scores) {
    const uint32_t stage = score_at_.stage();
    store_transposed(d_scores, shared_.d_scores[stage][group_], row_in_group());
    shared_.scores_stored[stage].arrive_as_warp();
  }

  __device__ __forceinline__ static void start_adding(
      cuda::Sums<shape.head_dim>& sums, Rounded& left,
      const typename Shared<shape>::QueryTile& right) {
    pin(sums);
    pin(left);
    begin_products();
    start_adding_product(sums, left, right);
  }

  __device__ __forceinline__ void start_dq(PieceSums& dq) {
    const Piece<shape> piece(group_);
    const uint32_t stage = score_at_.stage();
    shared_.scores_stored[stage].wait(score_at_.lap_parity());
    score_at_.advance();
    begin_products();
    start_product<Element>(dq, shared_.d_scores[stage], piece.first_row,
                           shared_.keys[key_at_.stage()], piece.panel);
  }

  // Gives the piece to the step's writer or, at the end of a relay, finishes it.
  __device__ __forceinline__ void hand_over(PieceSums& dq, const Tile& tile, Step step) {
    Handover& handover = shared_.handovers[group_];
    const auto give_back = [&] { handover.returned[writer_at_.stage()].arrive(); };
    const bool closes = arguments_.plan.relays && step.query < uniform(tile.closes_before);
    const auto first = static_cast<unsigned>(
        arguments_.scratch.index(tile.batch, tile.queries.first, tile.first_head + step.member));
    handover.granted[writer_at_.stage()].wait(writer_at_.lap_parity());
    if (!closes) {
      for_each_pair(dq, first, [](float2& sums, float& even, float& odd) { sums = {even, odd}; });
      ptx::fence_proxy_async(ptx::space_shared);
      give_back();
    } else {
      if (step.query < uniform(tile.opens_from)) {
        for_each_pair(dq, first, [](float2 sums, float& even, float& odd) {
          even += sums.x;
          odd += sums.y;
        });
      }
      give_back();
      store_dq(dq, tile, step);
    }
    __syncwarp();
    writer_at_.advance();
  }

  // Visits this lane's pairs of a piece, and their places in the buffer. `first` has the low bits
  // of its first row in the scratch.
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(PieceSums& dq, unsigned first, Visit visit) const {
    const unsigned lane = cuda::unhoisted_lane();
    const unsigned row = row_in_group() + lane / cuda::quad_size;
    float* const own = shared_.pieces[group_] + row * Panels::width + 2 * (lane % cuda::quad_size);
#pragma unroll
    for (int i = 0; i < dq.per_row; i += 2) {
      float* const pair = own + Panels::column(first + row, 4 * i);
#pragma unroll
      for (int half = 0; half < cuda::rows_per_lane; ++half) {
        visit(*reinterpret_cast<float2*>(pair + 8 * half * Panels::width), dq(half, i),
              dq(half, i + 1));
      }
    }
  }

  __device__ __forceinline__ void store_dq(PieceSums& dq, const Tile& tile, Step step) const {
    const Piece<shape> piece(group_);
    const attention::Problem& forward = arguments_.problem.forward;
    const Box box = box_of(tile.batch, tile.first_head + step.member, tile.queries,
                           step.query + piece.first_row + row_in_group(), cuda::fragment_rows);
    store(dq, forward.scale, arguments_.problem.dq, box, piece.panel * Panels::width,
          forward.head_dim);
  }

  __device__ __forceinline__ void store_gradients(const Tile& tile) {
    const Problem& problem = arguments_.problem;
    const attention::Problem& forward = problem.forward;
    const Box box = box_of(tile.batch, tile.kv_head, tile.keys, warp_row(), cuda::fragment_rows);
    if (const PartialSums& partial = arguments_.partial; partial.data != nullptr) {
      float* const first =
          partial.at(box.batch, box.first, tile.first_head / arguments_.plan.heads);
      cuda::store_rows(dk_, first, 2 * shape.head_dim, box.count, shape.head_dim);
      cuda::store_rows(dv_, first + shape.head_dim, 2 * shape.head_dim, box.count, shape.head_dim);
      __syncwarp();
      return;
    }
    store(dv_, shape.general ? forward.scores.dropout.factor : 1, problem.dv, box, 0,
          forward.value_dim);
    store(dk_, forward.scale, problem.dk, box, 0, forward.head_dim);
  }

  template <int columns>
  __device__ __forceinline__ static void store(cuda::Sums<columns>& sums, float factor,
                                               const View& view, Box box, int first_channel,
                                               int channels) {
    cuda::Operand<Element, columns> rounded;
    sums.scale_rows({factor, factor});
    rounded.round_from(sums);
    cuda::store_rows(rounded, view.at<Element>(box.batch, box.first, box.head) + first_channel,
                     view.row_stride, box.count, channels - first_channel);
    __syncwarp();  // or ptxas takes the whole loop for divergent
  }

  const Arguments& arguments_;
  Shared<shape>& shared_;
  const int warp_;   // among the block's consumers
  const int group_;  // likewise
  const Turns<consumers> turns_;

  Cursor<key_stages> key_at_;
  Cursor<1> value_at_;
  Cursor<query_stages> query_at_;
  Cursor<Shared<shape>::score_stages> score_at_;
  Cursor<writers> writer_at_;

  cuda::Sums<shape.head_dim> dk_, dv_;
};

}  // namespace treadle::attention::backward::sm90
