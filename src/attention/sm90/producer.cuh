// The warpgroup that chooses tiles and loads them. Keys, values and queries each have a thread in a
// warp of their own, so that none waits for another's buffer.
#pragma once

#include "attention/sm90/block.cuh"

namespace treadle::attention::sm90 {

template <Shape shape>
class Producer {
 public:
  __device__ Producer(const Arguments& arguments, Shared<shape>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void run(int warp) {
    if (!elect_one()) return;
    if (warp == 0) schedule_and_load_keys();
    if (warp == 1) load_values();
    if (warp == 2) load_queries();
  }

 private:
  using QueryTile = typename Shared<shape>::QueryTile;
  using KeyTile = typename Shared<shape>::KeyTile;

  // Taking a tile as late as this lets it go to the block that will be free first.
  __device__ __forceinline__ void schedule_and_load_keys() {
    prefetch_map(arguments_.k);
    cuda::wait_for_previous_kernel();  // the other warps touch memory only after a post

    const Schedule& schedule = arguments_.schedule;
    Queue* const queue = arguments_.queue;
    const bool packed = schedule.problem().packed;
    const unsigned tiles = packed ? queue->tiles : arguments_.tiles;
    Cursor<shape.stages> at;
    for (unsigned index = blockIdx.x; index < tiles;) {
      const Tile tile =
          packed ? schedule.packed_tile(index, queue->slots()) : schedule.dense_tile(index);
      shared_.mailbox.post(mail_, tile);
      stream(tile, arguments_.k, shared_.keys, shared_.key_pipeline, at);
      index = gridDim.x + (queue != nullptr ? atomicAdd(&queue->taken, 1) : index);
    }
    shared_.mailbox.post(mail_, Tile{});
  }

  __device__ __forceinline__ void load_values() {
    prefetch_map(arguments_.v);
    Cursor<shape.stages> at;
    for (Tile tile; (tile = shared_.mailbox.receive(mail_)).exists();) {
      stream(tile, arguments_.v, shared_.values, shared_.value_pipeline, at);
    }
  }

  __device__ __forceinline__ void load_queries() {
    prefetch_map(arguments_.q);
    Cursor<shape.query_stages> at;
    for (Tile tile; (tile = shared_.mailbox.receive(mail_)).exists(); at.advance()) {
      const auto box = [&](int consumer) {
        return box_of(tile.batch, tile.head, tile.queries, consumer * wgmma_rows, wgmma_rows);
      };
      // A lone buffer is in use until the last tile's final scores, too late to start from DRAM.
      if (shape.query_stages == 1 && !shape.queries_in_registers) {
#pragma unroll 1
        for (int consumer = 0; consumer < shape.consumers; ++consumer) {
          start_prefetch<QueryTile>(arguments_.q, box(consumer));
        }
      }
#pragma unroll 1
      for (int consumer = 0; consumer < shape.consumers; ++consumer) {
        Barrier& done = shared_.query_pipelines[consumer].acquire(at, sizeof(QueryTile));
        start_load(shared_.queries[consumer][at.stage()], arguments_.q, box(consumer), done,
                   Reuse::none);
      }
    }
  }

  // Sends a tile's keys or values through their ring.
  __device__ __forceinline__ void stream(const Tile& tile, const RowMap& map, KeyTile* ring,
                                         Pipeline<shape.stages>& pipeline,
                                         Cursor<shape.stages>& at) {
    const int steps = tile.steps(tile.queries.count, shape.key_rows);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      const Box box =
          box_of(tile.batch, tile.kv_head, tile.keys, step * shape.key_rows, shape.key_rows);
      start_load(ring[at.stage()], map, box, pipeline.acquire(at, sizeof(KeyTile)));
    }
  }

  const Arguments& arguments_;
  Shared<shape>& shared_;
  Mailbox::Position mail_;
};

}  // namespace treadle::attention::sm90
