// The warp that takes tiles from the queue and posts them to the others.
#pragma once

#include "attention/backward/sm90/block.cuh"

namespace treadle::attention::backward::sm90 {

template <Shape shape>
class Scheduler {
 public:
  __device__ Scheduler(const Arguments& arguments, Shared<shape>& shared)
      : arguments_(arguments), shared_(shared) {}

  // Even a block's first tile comes from the queue. So every tile that another may wait for is in
  // the hands of a block that is running.
  __device__ __forceinline__ void run() {
    if (elect_one()) {
      prefetch_map(arguments_.k);
      prefetch_map(arguments_.v);
      prefetch_map(arguments_.q);
      prefetch_map(arguments_.d_out);
    }
    cuda::wait_for_previous_kernel();  // the other warps touch memory only after a post

    auto& pipeline = shared_.tile_pipeline;
    Cursor<Shared<shape>::tile_stages> at;
    while (true) {
      pipeline.wait_until_free(at);
      Tile& tile = shared_.tiles[at.stage()];
      unsigned index = 0;
      if (lane_index() == 0) index = atomicAdd(Counters(arguments_.scratch).queue(), 1);
      index = uniform(index);
      if (index >= arguments_.plan.tiles()) {
        if (lane_index() > 0) return;
        tile.steps = 0;
        pipeline.arrivals(at).arrive();
        return;
      }
      if (!draft(tile, index)) continue;
      if (lane_index() == 0) {
        pipeline.arrivals(at).arrive();
        prefetch(tile);
      }
      __syncwarp();
      shared_.tile_wanted.wait(at.stage() % 2);
      at.advance();
    }
  }

 private:
  // Tells whether the tile has steps. All lanes but the first look at the slot before.
  __device__ __forceinline__ bool draft(Tile& tile, unsigned index) const {
    const attention::Problem& problem = arguments_.problem.forward;
    const Place place(problem, arguments_.plan, index);
    const unsigned slot = place.slot - (lane_index() > 0 && place.slot > 0 ? 1 : 0);
    const KeyTile keys = KeySlots<key_rows>(problem)[slot];
    const int before = __shfl_sync(cuda::all_lanes, working_sequence(keys), 1);
    if (lane_index() == 0 && keys.is_seen()) {
      tile = tile_of(problem, arguments_.plan, place, keys, before);
    }

    const Rows seen{uniform(keys.key_begin - keys.first_key),
                    uniform(keys.key_end - keys.key_begin)};
    const Box all{uniform(keys.batch), place.first_head / problem.group_size(),
                  uniform(keys.keys.first), uniform(keys.keys.count)};
    if (seen.count < all.count) {
      clear_unseen(arguments_.problem.dk, problem.head_dim, all, seen);
      clear_unseen(arguments_.problem.dv, problem.value_dim, all, seen);
    }
    return seen.count > 0;
  }

  // Zeroes the gradients of `all` of a slot's keys, but for the `seen` among them.
  __device__ __forceinline__ static void clear_unseen(const View& view, int channels, Box all,
                                                      Rows seen) {
    constexpr int chunks = shape.head_dim / cuda::chunk_columns;
    const int channel = lane_index() % chunks * cuda::chunk_columns;
    uint16_t* const first = view.at<uint16_t>(all.batch, all.first, all.head) + channel;
#pragma unroll 1
    for (int row = lane_index() / chunks; row < all.count; row += cuda::warp_size / chunks) {
      const bool is_seen = row >= seen.first && row < seen.first + seen.count;
      if (!is_seen && channel < channels) {
        *reinterpret_cast<uint4*>(first + row * view.row_stride) = {};
      }
    }
    __syncwarp();
  }

  // The loader will have no buffers for these until just before they are needed.
  __device__ __forceinline__ void prefetch(const Tile& tile) const {
    const Box queries = query_box<shape>(tile, tile.first_step());
    start_prefetch<typename Shared<shape>::QueryTile>(arguments_.q, queries);
    start_prefetch<typename Shared<shape>::QueryTile>(arguments_.d_out, queries);
#pragma unroll 1
    for (int part = 0; part < consumers; ++part) {
      start_prefetch<typename Shared<shape>::KeyPart>(arguments_.k, key_box(tile, part));
      start_prefetch<typename Shared<shape>::KeyPart>(arguments_.v, key_box(tile, part));
    }
  }

  const Arguments& arguments_;
  Shared<shape>& shared_;
};

}  // namespace treadle::attention::backward::sm90
