// The warpgroup that chooses tiles and loads them. Keys, values and queries each have a warp of
// their own, so that none waits for another's buffer. One lane of each runs in a plain kernel; in a
// general one all do, to read the block mask and the page table together.
#pragma once

#include "attention/sm90/block.cuh"

namespace treadle::attention::sm90 {

template <Shape shape>
class Producer {
 public:
  __device__ Producer(const Arguments& arguments, Shared<shape>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void run(int warp) {
    if (!shape.general && !elect_one()) return;
    if (warp == 0) schedule_and_load_keys();
    if (warp == 1) load_values();
    if (warp == 2 && is_leader()) load_queries();
  }

 private:
  using QueryTile = typename Shared<shape>::QueryTile;

  __device__ __forceinline__ static bool is_leader() { return !shape.general || elect_one(); }

  // Taking a tile as late as this lets it go to the block that will be free first.
  __device__ __forceinline__ void schedule_and_load_keys() {
    prefetch_map(arguments_.k);
    cuda::wait_for_previous_kernel();  // the other warps touch memory only after a post

    const Schedule& schedule = arguments_.schedule;
    Queue* const queue = arguments_.queue;
    const unsigned tiles = schedule.has_slots() ? queue->tiles : arguments_.tiles;
    Cursor<shape.stages> at;
    for (unsigned index = blockIdx.x; index < tiles; index = next_index()) {
      const Tile& tile = shared_.mailbox.draft(mail_);
      write(schedule.tile(index, Queue::slots(queue)));
      post(count_steps(tile));
      for_each_step(tile, [&](KeyStep step) {
        send(shared_.keys, shared_.key_pipeline, at, arguments_.k, tile, step, shared_.key_steps);
      });
    }
    write(Tile{});
    post(0);
  }

  __device__ __forceinline__ unsigned next_index() const {
    if (arguments_.queue == nullptr) return ~0U;
    unsigned taken = 0;
    if (!shape.general || lane_index() == 0) taken = atomicAdd(&arguments_.queue->taken, 1);
    return gridDim.x + (shape.general ? uniform(taken) : taken);
  }

  // Tiles are read from the mailbox, even by their writer, which has too few registers for one.
  __device__ __forceinline__ void write(Tile tile) {
    if constexpr (shape.general) {
      const ScoreOptions& options = arguments_.schedule.problem().scores;
      if (tile.keys.count > 0) tile.slope = options.slope(tile.batch, tile.head);
    }
    if (is_leader()) shared_.mailbox.draft(mail_) = tile;
    if (shape.general) __syncwarp();
  }

  __device__ __forceinline__ void post(int steps) {
    if (is_leader()) {
      shared_.mailbox.draft(mail_).steps = steps;
      shared_.mailbox.post(mail_);
    }
    if (shape.general) __syncwarp();
    mail_.advance();
  }

  __device__ __forceinline__ void load_values() {
    prefetch_map(arguments_.v);
    Cursor<shape.stages> at;
    while (true) {
      const Tile& tile = shared_.mailbox.receive(mail_);
      if (tile.steps == 0) return;
      for_each_step(tile, [&](KeyStep step) {
        send(shared_.values, shared_.value_pipeline, at, arguments_.v, tile, step);
      });
      if (shape.general) __syncwarp();
    }
  }

  __device__ __forceinline__ void load_queries() {
    prefetch_map(arguments_.q);
    Cursor<shape.query_stages> at;
    for (Tile tile; (tile = shared_.mailbox.receive(mail_)).steps > 0; at.advance()) {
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
        auto& pipeline = shared_.query_pipelines[consumer];
        pipeline.wait_until_free(at);
        pipeline.expect(at, sizeof(QueryTile));
        start_load(shared_.queries[consumer][at.stage()], arguments_.q, box(consumer),
                   pipeline.arrivals(at), Reuse::none);
      }
    }
  }

  // Loads a step's keys or values into the next stage of their ring. A general kernel also leaves a
  // note of the step in `notes`, if there are any.
  template <class Buffer>
  __device__ __forceinline__ void send(Buffer* ring, Pipeline<shape.stages>& pipeline,
                                       Cursor<shape.stages>& at, const RowMap& map,
                                       const Tile& tile, KeyStep step, KeyStep* notes = nullptr) {
    Buffer& buffer = ring[at.stage()];
    const bool is_paged = shape.general && arguments_.schedule.problem().page_table;
    int row = lane_index() * arguments_.box_rows;
    Box box{};
    if (is_paged) box = paged_box(tile, step, row);
    if (is_leader()) {
      pipeline.wait_until_free(at);
      if (shape.general && notes != nullptr) notes[at.stage()] = step;
      pipeline.expect(at, sizeof(Buffer));
      if (!is_paged) {
        start_load(buffer, map,
                   box_of(tile.batch, tile.kv_head, tile.keys, step.offset(), shape.key_rows),
                   pipeline.arrivals(at));
      }
    }
    if (is_paged) {
      __syncwarp();
#pragma unroll 1
      while (row < shape.key_rows) {
        start_load(buffer, map, box, pipeline.arrivals(at), Reuse::normal, row);
        row += cuda::warp_size * arguments_.box_rows;
        box = paged_box(tile, step, row);
      }
      __syncwarp();
    }
    at.advance();
  }

  // The keys from a step's `row` on, as far as a box goes. It is empty if no query sees them, since
  // their page may have been freed.
  __device__ __forceinline__ Box paged_box(const Tile& tile, KeyStep step, int row) const {
    const PageTable& table = arguments_.schedule.problem().page_table;
    const int first = step.offset() + row;
    const int count = min(tile.band().key_end(tile.queries.count - 1) - first, arguments_.box_rows);
    if (row >= shape.key_rows || count <= 0 || first + count <= tile.band().key_begin(0)) return {};
    const unsigned key = tile.first_key + first;
    const int page = table.page(tile.batch, key / table.page_size);
    if (table.holds(page))
      return {page, tile.kv_head, static_cast<int>(key % table.page_size), count};
    *arguments_.fault = Fault::bad_pages;
    return {};
  }

  __device__ __forceinline__ const BlockMask& block_mask() const {
    return arguments_.schedule.problem().scores.block_mask;
  }

  // What the block mask shows of the tile of keys at `offset`.
  __device__ __forceinline__ Coverage coverage(const Tile& tile, int offset) const {
    const int end = min(offset + shape.key_rows, tile.band().key_end(tile.queries.count - 1));
    if (offset >= end) return Coverage::none;
    return block_mask().coverage(tile.batch, tile.head, tile.first_query,
                                 tile.first_query + tile.queries.count, tile.first_key + offset,
                                 tile.first_key + end);
  }

  // Calls `visit(first, shown, mixed)` for 32 tiles of keys at a time, with a bit for each.
  template <class Visit>
  __device__ __forceinline__ void scan_blocks(const Tile& tile, Visit visit) const {
    const int span = tile.steps_before(tile.queries.count, shape.key_rows);
#pragma unroll 1
    for (int first = 0; first < span; first += cuda::warp_size) {
      const Coverage own = coverage(tile, (first + lane_index()) * shape.key_rows);
      visit(first, __ballot_sync(cuda::all_lanes, own != Coverage::none),
            __ballot_sync(cuda::all_lanes, own == Coverage::some));
    }
  }

  __device__ __forceinline__ int count_steps(const Tile& tile) const {
    if (!shape.general || !block_mask())
      return tile.steps_before(tile.queries.count, shape.key_rows);
    int steps = 0;
    scan_blocks(tile, [&](int, uint32_t shown, uint32_t) { steps += __popc(shown); });
    return max(steps, 1);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_step(const Tile& tile, Visit visit) const {
    if (!shape.general || !block_mask()) {
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step) visit(KeyStep::of(step * shape.key_rows));
      return;
    }
    bool shows_any = false;
    scan_blocks(tile, [&](int first, uint32_t shown, uint32_t mixed) {
#pragma unroll 1
      for (; shown != 0; shown &= shown - 1) {
        const int bit = __ffs(shown) - 1;
        visit(KeyStep::of((first + bit) * shape.key_rows, (mixed >> bit & 1) != 0));
        shows_any = true;
      }
    });
    if (!shows_any) visit(KeyStep::of(round_up(tile.keys.count, 2)));  // past the last key
  }

  const Arguments& arguments_;
  Shared<shape>& shared_;
  Mailbox::Position mail_;
};

}  // namespace treadle::attention::sm90
