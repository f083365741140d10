// What the warps of one block share: its shape, the kernel's arguments and shared memory.
#pragma once

#include "attention/scoring.cuh"
#include "attention/sm90/queue.h"
#include "attention/sm90/schedule.h"
#include "cuda/mma.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace treadle::attention::sm90 {

using namespace cuda::sm90;
using cuda::SwizzledTile;

// docs/hopper.md gives the reasons for each kernel's values.
struct Shape {
  int head_dim;  // the largest that it serves
  int value_dim = head_dim;
  int consumers;  // warpgroups, with 64 queries each
  int key_rows;
  int stages = 2;  // of keys, and of values
  int query_stages = 1;
  int blocks_per_sm = 1;
  bool queries_in_registers = false;
  bool staged_output = true;
  bool turns = true;
  bool general = false;  // serves the options that act on scores

  constexpr int query_rows() const { return consumers * wgmma_rows; }
  constexpr bool is_tall() const { return consumers > 2; }
  constexpr int threads() const { return (1 + consumers) * warpgroup_size; }

  // A thread's registers. All start with an even share; then the producer keeps what the consumers
  // cannot take, which is at least 32.
  constexpr int starting_registers() const { return 65536 / blocks_per_sm / threads() / 8 * 8; }
  constexpr int consumer_registers() const {
    return ((1 + consumers) * starting_registers() - 32) / consumers / 8 * 8;
  }
  constexpr int producer_registers() const {
    return (1 + consumers) * starting_registers() - consumers * consumer_registers();
  }
};

struct Arguments {
  RowMap q, k, v, out;
  Schedule schedule;
  Queue* queue;    // null if no block has more than one tile
  unsigned tiles;  // of a batch without slots
  Scales scales;
  int box_rows;  // of k and v; with pages, the most that never straddle two
  Fault* fault;
};

// Tells the other warps which tiles the scheduling thread took. It needs no barrier against
// overwriting: that thread takes a tile only after loading the last one's keys, so no warp lags it
// by more than the key stages and three tiles.
class Mailbox {
 public:
  static constexpr int slots = 16;
  static constexpr int most_key_stages = slots - 4;
  using Position = Cursor<slots>;

  __device__ __forceinline__ void init() {
    for (Barrier& barrier : posted_) barrier.init(1);
  }

  __device__ __forceinline__ Tile& draft(Position at) { return tiles_[at.stage()]; }
  __device__ __forceinline__ void post(Position at) { posted_[at.stage()].arrive(); }

  __device__ __forceinline__ const Tile& receive(Position& at) {
    posted_[at.stage()].wait(at.lap_parity());
    const Tile& tile = tiles_[at.stage()];
    at.advance();
    return tile;
  }

 private:
  Tile tiles_[slots];
  Barrier posted_[slots];
};

// Which of a tile's keys a stage holds.
struct KeyStep {
  // `offset` is even. `blocks_differ` if the block mask hides some of those keys' scores.
  __device__ __forceinline__ static KeyStep of(int offset, bool blocks_differ = false) {
    return {offset | (blocks_differ ? 1 : 0)};
  }

  __device__ __forceinline__ int offset() const { return word & ~1; }
  __device__ __forceinline__ bool blocks_differ() const { return (word & 1) != 0; }

  int word;
};

template <Shape shape>
struct Shared {
  using QueryTile = SwizzledTile<wgmma_rows, shape.head_dim>;
  using KeyTile = SwizzledTile<shape.key_rows, shape.head_dim>;
  using ValueTile = SwizzledTile<shape.key_rows, shape.value_dim>;
  using OutputTile = SwizzledTile<cuda::fragment_rows, shape.staged_output ? shape.value_dim : 32>;
  static_assert(shape.stages <= Mailbox::most_key_stages);

  __device__ __forceinline__ void init_barriers() {
    mailbox.init();
    for (auto& pipeline : query_pipelines) pipeline.init(warps_per_group);
    key_pipeline.init(shape.consumers * warps_per_group);
    value_pipeline.init(shape.consumers * warps_per_group);
    publish_barriers();
  }

  QueryTile queries[shape.consumers][shape.query_stages];
  KeyTile keys[shape.stages];
  ValueTile values[shape.stages];
  OutputTile outputs[shape.staged_output ? shape.consumers * warps_per_group : 1];
  Mailbox mailbox;
  KeyStep key_steps[shape.stages];  // of a general kernel
  Pipeline<shape.query_stages> query_pipelines[shape.consumers];
  Pipeline<shape.stages> key_pipeline;
  Pipeline<shape.stages> value_pipeline;
};

// The part of `rows` that a box of `height` holds from its row `start` on, perhaps nothing.
__device__ __forceinline__ Box box_of(int batch, int head, Rows rows, int start, int height) {
  const int skipped = min(start, rows.count);
  return {batch, head, rows.first + skipped, min(rows.count - skipped, height)};
}

}  // namespace treadle::attention::sm90
