// A block that owns one tile of one KV head's keys. It keeps their dk and dv in registers, walks
// the queries of the head's group that see them, and adds its share of dq to float32 sums.
#pragma once

#include "attention/backward/sm80/loader.cuh"
#include "attention/backward/sm80/output.cuh"
#include "attention/backward/sm80/relay.cuh"
#include "attention/backward/sm80/scores.cuh"
#include "attention/backward/sm80/step_scan.cuh"

namespace treadle::attention::backward::sm80 {

template <class Element, Shape shape, SumOrder order>
class Block {
 public:
  __device__ Block(const Arguments& arguments, Shared<shape>& shared)
      : arguments_(arguments),
        forward_(arguments.problem.forward),
        shared_(shared),
        loader_(arguments, shared),
        work_(shared.work),
        warp_(own_warp()) {}

  __device__ __forceinline__ void run() {
    dk_.clear();
    dv_.clear();
    ShownStep shown = shown_from(work_.steps.begin);
    if (shown.number < work_.steps.end) {
      loader_.copy_keys(work_.tile, work_.kv_head);
      copy_queries(shown.number);
    }
#pragma unroll 1
    while (shown.number < work_.steps.end) {
      cuda::finish_copies();
      find_scores(shown);
      __syncthreads();
      add_to_dk_and_dv();
      const ShownStep next = shown_from(shown.number + 1);
      __syncthreads();
      if (next.number < work_.steps.end) copy_queries(next.number);
      add_to_dq(shown.number);
      shown = next;
    }
    if (arguments_.problem.deterministic) relay().finish(work_.steps.end);
    write_dk_and_dv();
  }

 private:
  static constexpr int query_rows = shape.query_rows;
  static constexpr int key_rows = shape.key_rows;
  static constexpr int head_dim = shape.head_dim;
  static_assert(shape.dk.rows * shape.dk.columns * shape.warps == key_rows * head_dim);
  static_assert(shape.dq.rows * shape.dq.columns * shape.warps == head_dim * query_rows);

  __device__ __forceinline__ void copy_queries(int number) const {
    const Step step = step_at(number);
    loader_.copy_queries(work_.tile, step.query, work_.first_head + step.member);
  }

  // weights = exp(q k^T - lse), and d_products = weights * (d_out v^T - delta)
  __device__ __forceinline__ void find_scores(ShownStep shown) const {
    constexpr int patches = query_rows * key_rows / (shape.scores.rows * shape.scores.columns);
    const Step step = step_at(shown.number);
    const KeyTile& tile = work_.tile;
    const bool is_edge = (tile.band.key_begin(step.query + query_rows - 1) > tile.first_key) |
                         (tile.band.key_end(step.query) < tile.first_key + key_rows);
#pragma unroll 1
    for (int turn = 0; turn < patches; turn += shape.warps) {
      if (patches < shape.warps && warp_ >= patches) break;
      const ScorePatch<Element, shape> patch(arguments_, shared_, step,
                                             origin_of<shape.scores, key_rows>(turn + warp_));
      if constexpr (shape.general) {
        patch.find_general(is_edge, shown.blocks_differ);
      } else {
        patch.find_plain(is_edge);
      }
    }
  }

  // dv += weights^T d_out, and dk += d_products^T q
  __device__ __forceinline__ void add_to_dk_and_dv() {
    const Origin at = origin_of<shape.dk, head_dim>(warp_);
    dv_.template add_product<Element, Side::transposed, Side::as_is>(shared_.weights, shared_.d_out,
                                                                     at);
    dk_.template add_product<Element, Side::transposed, Side::as_is>(shared_.d_products, shared_.q,
                                                                     at);
  }

  // dq^T += k^T d_products^T
  __device__ __forceinline__ void add_to_dq(int number) const {
    const Origin at = origin_of<shape.dq, query_rows>(warp_);
    PatchSums<shape.dq> dq;
    dq.clear();
    dq.template add_product<Element, Side::transposed, Side::transposed>(shared_.k,
                                                                         shared_.d_products, at);

    const Scratch& scratch = arguments_.scratch;
    const KeyTile& tile = work_.tile;
    const Step step = step_at(number);
    const int query = step.query + at.column;
    const int64_t row =
        scratch.index(tile.batch, tile.queries.first + query, work_.first_head + step.member);
    if (arguments_.problem.deterministic) relay().wait_for(number);
    add_to_sums<head_dim, order>(dq, scratch.sums + row * head_dim + at.row,
                                 at.row < forward_.head_dim ? tile.query_end - query : 0);
    if (arguments_.problem.deterministic) relay().pass_on(number);
  }

  __device__ __forceinline__ void write_dk_and_dv() {
    const Problem& problem = arguments_.problem;
    const KeyGradient dk{problem.dk, forward_.head_dim, arguments_.in_chunks.dk, forward_.scale};
    const KeyGradient dv{problem.dv, forward_.value_dim, arguments_.in_chunks.dv,
                         shape.general ? forward_.scores.dropout.factor : 1};
    const Origin at = origin_of<shape.dk, head_dim>(warp_);
    dk.write<Element, shape>(dk_, at, work_, shared_.k);
    dv.write<Element, shape>(dv_, at, work_, shared_.v);
  }

  __device__ __forceinline__ ShownStep shown_from(int number) {
    const BlockMask& blocks = forward_.scores.block_mask;
    if (!shape.general || !blocks) return {number};
    return scan_.find(number, work_.steps.end, [&](int own) {
      const KeyTile& tile = work_.tile;
      const Step step = step_at(own);
      return blocks.coverage(tile.batch, work_.first_head + step.member, step.query,
                             min(step.query + query_rows, tile.query_end), tile.key_begin,
                             tile.key_end);
    });
  }

  __device__ __forceinline__ Step step_at(int number) const {
    return work_.steps.at(number, arguments_.group_size);
  }

  __device__ __forceinline__ Relay<shape.warps> relay() const {
    return {arguments_.scratch, work_};
  }

  const Arguments& arguments_;
  const attention::Problem& forward_;
  Shared<shape>& shared_;
  const Loader<shape> loader_;
  const Work& work_;
  const int warp_;
  StepScan scan_;

  PatchSums<shape.dk> dk_, dv_;
};

}  // namespace treadle::attention::backward::sm80
