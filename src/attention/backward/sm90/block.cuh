// What the warps of one block share: its shape, the kernel's arguments and shared memory.
#pragma once

#include "attention/backward/cuda/scratch.h"
#include "attention/backward/sm90/plan.h"
#include "attention/sm90/block.cuh"

namespace treadle::attention::backward::sm90 {

using namespace cuda::sm90;
using attention::sm90::box_of;
using cuda::SwizzledTile;

inline constexpr int consumers = key_rows / wgmma_rows;  // warpgroups
inline constexpr int consumer_warps = consumers * warps_per_group;
inline constexpr int consumer_threads = consumers * warpgroup_size;
inline constexpr int writers = warps_per_group - 2;  // warps, beside the scheduler and the loader
inline constexpr int threads = (1 + consumers) * warpgroup_size;
inline constexpr int consumer_registers = 232;
inline constexpr int producer_registers = 40;
inline constexpr int query_stages = 2;
inline constexpr int key_stages = 2;

struct Shape {
  int head_dim;          // the largest that it serves
  bool general = false;  // serves softcap, ALiBi and dropout

  constexpr int query_rows() const { return query_rows_for(head_dim); }
};

struct Arguments {
  RowMap q, k, v, d_out;
  Problem problem;
  Scratch scratch;
  Plan plan;
  Scales scales;
  PartialSums partial;
};

// A consumer's share of a step's dq, which is a square: a panel of its channels, or half its rows.
template <Shape shape>
struct Piece {
  static constexpr bool by_rows = shape.head_dim == Panels::width;

  __device__ __forceinline__ explicit Piece(int consumer)
      : first_row(by_rows ? consumer * wgmma_rows : 0), panel(by_rows ? 0 : consumer) {}

  int first_row;
  int panel;
};

// A step's `RowTerms`, in the order in which a lane reads its own four of 16 queries at once.
template <int rows>
struct alignas(16) StepTerms {
  __device__ __forceinline__ static int place(unsigned query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
  }

  float shifts[rows];  // times log2(e)
  float deltas[rows];
};

// The buffer through which a consumer's pieces of dq go. Writers take the steps in turn, and each
// has barriers of its own, since it would not see every phase of a shared one.
struct Handover {
  __device__ __forceinline__ void init() {
    for (int writer = 0; writer < writers; ++writer) {
      vacated[writer].init(1);
      granted[writer].init(1);
      returned[writer].init(warpgroup_size);
    }
  }

  Barrier vacated[writers];   // by the writer of the step before
  Barrier granted[writers];   // to the consumer: empty, or with the sums that it is to close
  Barrier returned[writers];  // by the consumer
};

template <Shape shape>
struct Shared {
  static constexpr int tile_stages = 4;
  static constexpr int score_stages = 2;
  using KeyPart = SwizzledTile<wgmma_rows, shape.head_dim>;
  using QueryTile = SwizzledTile<shape.query_rows(), shape.head_dim>;

  __device__ __forceinline__ void init_barriers() {
    tile_pipeline.init(cuda::warp_size + writers + consumer_threads);
    tile_wanted.init(1);
    key_pipeline.init(consumer_warps);
    value_pipeline.init(consumer_warps);
    query_pipeline.init(consumer_threads, cuda::warp_size);
    for (Barrier& barrier : scores_stored) barrier.init(consumer_warps);
    for (Handover& handover : handovers) handover.init();
    publish_barriers();
  }

  KeyPart keys[key_stages][consumers];
  KeyPart values[consumers];
  QueryTile queries[query_stages];
  QueryTile d_outs[query_stages];

  // A warp that has seen one stage complete knows that every product has finished with the other.
  SwizzledTile<shape.query_rows(), wgmma_rows> d_scores[score_stages][consumers];
  float pieces[consumers][wgmma_rows * Panels::width];
  StepTerms<shape.query_rows()> terms[query_stages];
  Tile tiles[tile_stages];

  Pipeline<tile_stages> tile_pipeline;
  Barrier tile_wanted;  // by the loader, once in each tile
  Pipeline<key_stages> key_pipeline;
  Pipeline<1> value_pipeline;
  Pipeline<query_stages> query_pipeline;  // also of `d_outs` and `terms`
  Barrier scores_stored[score_stages];
  Handover handovers[consumers];
};

__device__ __forceinline__ Box key_box(const Tile& tile, int consumer) {
  return box_of(tile.batch, tile.kv_head, tile.keys, consumer * wgmma_rows, wgmma_rows);
}

template <Shape shape>
__device__ __forceinline__ Box query_box(const Tile& tile, Step step) {
  constexpr int rows = shape.query_rows();
  return {tile.batch, tile.first_head + step.member, tile.queries.first + step.query,
          min(tile.queries.count - step.query, rows)};
}

}  // namespace treadle::attention::backward::sm90
