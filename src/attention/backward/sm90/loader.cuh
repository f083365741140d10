// The warp that loads what the steps read.
#pragma once

#include <numbers>

#include "attention/backward/sm90/block.cuh"

namespace treadle::attention::backward::sm90 {

template <Shape shape>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, Shared<shape>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void run() {
    for (Cursor<Shared<shape>::tile_stages> at;; at.advance()) {
      shared_.tile_pipeline.wait(at);
      const Tile& posted = shared_.tiles[at.stage()];
      const int steps = uniform(posted.steps);
      if (steps == 0) return;

      // A copy that ptxas can keep where TMA takes its operands from.
      const Tile tile{.batch = uniform(posted.batch),
                      .kv_head = uniform(posted.kv_head),
                      .first_head = uniform(posted.first_head),
                      .steps = steps,
                      .keys = {uniform(posted.keys.first), uniform(posted.keys.count)},
                      .queries = {uniform(posted.queries.first), uniform(posted.queries.count)},
                      .first_query = uniform(posted.first_query),
                      .stride = uniform(posted.stride),
                      .opens_from = uniform(posted.opens_from)};
      shared_.tile_pipeline.releases(at).arrive();
      load(tile);
    }
  }

 private:
  using KeyPart = typename Shared<shape>::KeyPart;
  using QueryTile = typename Shared<shape>::QueryTile;

  // Asking later lets a tile go to the block that will be free first, but finding it and fetching
  // its keys takes a few steps.
  static constexpr int notice_steps = 2;

  // The buffers come free in this order.
  __device__ __forceinline__ void load(const Tile& tile) {
    send(shared_.keys[key_at_.stage()], shared_.key_pipeline, key_at_, arguments_.k, tile);
#pragma unroll 1
    for (Step step = tile.first_step(); step.left > 0;) {
      const bool is_first = step.left == tile.steps;
      shared_.tile_wanted.arrive_as_warp(step.left == min(tile.steps, notice_steps));
      load_step(tile, step);
      step = Tile::after(step, tile.stride, arguments_.plan.heads);

      // A stage is free for too short a time to be filled from DRAM.
      if (step.left > 0 && (arguments_.plan.relays || tile.opens(step))) {
        if (elect_one()) {
          start_prefetch<QueryTile>(arguments_.q, query_box<shape>(tile, step));
          start_prefetch<QueryTile>(arguments_.d_out, query_box<shape>(tile, step));
        }
        __syncwarp();
      }
      if (is_first) send(shared_.values, shared_.value_pipeline, value_at_, arguments_.v, tile);
    }
  }

  template <int stages>
  __device__ __forceinline__ static void send(KeyPart (&parts)[consumers],
                                              Pipeline<stages>& pipeline, Cursor<stages>& at,
                                              const RowMap& map, const Tile& tile) {
    pipeline.wait_until_free(at);
    if (elect_one()) {
      pipeline.expect(at, sizeof parts);
#pragma unroll
      for (int part = 0; part < consumers; ++part) {
        start_load(parts[part], map, key_box(tile, part), pipeline.arrivals(at), Reuse::none);
      }
    }
    __syncwarp();
    at.advance();
  }

  // The copies start first, and are announced once the terms are in place too.
  __device__ __forceinline__ void load_step(const Tile& tile, Step step) {
    constexpr int per_lane = shape.query_rows() / cuda::warp_size;
    const Box box = query_box<shape>(tile, step);
    const Scratch& scratch = arguments_.scratch;
    const auto* const source = reinterpret_cast<const float2*>(
        scratch.terms + scratch.index(box.batch, box.first, box.head) + lane_index());
    float2 terms[per_lane];
#pragma unroll
    for (int i = 0; i < per_lane; ++i) terms[i] = __ldcg(source + i * cuda::warp_size);

    auto& pipeline = shared_.query_pipeline;
    const uint32_t stage = query_at_.stage();
    pipeline.wait_until_free(query_at_);
    if (elect_one()) {
      start_load(shared_.queries[stage], arguments_.q, box, pipeline.arrivals(query_at_));
      start_load(shared_.d_outs[stage], arguments_.d_out, box, pipeline.arrivals(query_at_));
    }
    auto& target = shared_.terms[stage];
#pragma unroll
    for (int i = 0; i < per_lane; ++i) {
      const int row = i * cuda::warp_size;
      const int place = row + target.place(lane_index());
      const RowTerms own =
          row + lane_index() < box.count ? RowTerms{terms[i].x, terms[i].y} : RowTerms{};
      target.shifts[place] = own.shift * std::numbers::log2e_v<float>;
      target.deltas[place] = own.delta;
    }
    pipeline.expect(query_at_, 2 * sizeof(QueryTile) / cuda::warp_size);
    __syncwarp();
    query_at_.advance();
  }

  const Arguments& arguments_;
  Shared<shape>& shared_;
  Cursor<key_stages> key_at_;
  Cursor<1> value_at_;
  Cursor<query_stages> query_at_;
};

}  // namespace treadle::attention::backward::sm90
