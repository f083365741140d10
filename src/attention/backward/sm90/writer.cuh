// The threads that carry the consumers' pieces of dq to the sums in global memory. A step of a
// relay waits for three round trips to the L2, which outlast it, so the writers take the steps in
// turn.
#pragma once

#include "attention/backward/sm90/block.cuh"
#include "cuda/sm90/bulk.cuh"

namespace treadle::attention::backward::sm90 {

template <Shape shape>
class Writer {
 public:
  __device__ Writer(const Arguments& arguments, Shared<shape>& shared)
      : arguments_(arguments), shared_(shared), number_(threadIdx.x / cuda::warp_size % writers) {}

  __device__ __forceinline__ void run() {
    Cursor<Shared<shape>::tile_stages> tile_at;
    Cursor<writers> at;
    while (true) {
      shared_.tile_pipeline.wait(tile_at);
      const Tile& tile = shared_.tiles[tile_at.stage()];
      if (tile.steps == 0) return;
#pragma unroll 1
      for (Step step = tile.first_step(); step.left > 0; at.advance()) {
        if (at.stage() == number_) serve(tile, step, at.lap_parity());
        step = Tile::after(step, tile.stride, arguments_.plan.heads);
      }
      shared_.tile_pipeline.release_as_thread(tile_at);
    }
  }

 private:
  // In a relay the first tile stores its pieces, those that follow add theirs, and the last is
  // given the sums. Otherwise all add.
  __device__ __forceinline__ void serve(const Tile& tile, Step step, uint32_t parity) const {
    const Scratch& scratch = arguments_.scratch;
    const bool relays = arguments_.plan.relays;
    const bool opens = relays && tile.opens(step);
    const bool closes = relays && tile.closes(step);
    const bool follows = relays && !opens;
    const int64_t first =
        scratch.index(tile.batch, tile.queries.first + step.query, tile.first_head + step.member);
    unsigned* const counter = Counters(scratch).of_row(first);

    const auto sums = [&](Piece<shape> piece) {
      return scratch.sums + Panels::row(scratch.rows, first + piece.first_row, piece.panel);
    };
    const auto bytes = [&](Piece<shape> piece) -> uint32_t {
      const int rows = tile.queries.count - step.query - piece.first_row;
      return min(max(rows, 0), wgmma_rows) * Panels::width * sizeof(float);
    };

    if (follows && closes) wait_for_counter(counter, tile.number);
#pragma unroll 1
    for (int consumer = 0; consumer < consumers; ++consumer) {
      const Piece<shape> piece(consumer);
      Handover& handover = shared_.handovers[consumer];
      Barrier& granted = handover.granted[number_];
      const uint32_t loaded = follows && closes ? bytes(piece) : 0;
      handover.vacated[number_].wait(number_ == 0 ? parity ^ 1 : parity);
      granted.arrive_expecting(loaded);
      if (loaded > 0) start_bulk_load(shared_.pieces[consumer], sums(piece), loaded, granted);
    }

    if (follows && !closes) wait_for_counter(counter, tile.number);
#pragma unroll 1
    for (int consumer = 0; consumer < consumers; ++consumer) {
      const Piece<shape> piece(consumer);
      Handover& handover = shared_.handovers[consumer];
      const uint32_t written = closes ? 0 : bytes(piece);
      handover.returned[number_].wait(parity);
      if (written > 0) {
        if (opens) {
          start_bulk_store(sums(piece), shared_.pieces[consumer], written);
        } else {
          start_bulk_add(sums(piece), shared_.pieces[consumer], written);
        }
        wait_for_bulk_reads();
      }
      handover.vacated[number_ + 1 == writers ? 0 : number_ + 1].arrive();
    }
    if (relays && !closes) publish_bulk_writes(counter, tile.number + 1);
  }

  const Arguments& arguments_;
  Shared<shape>& shared_;
  const uint32_t number_;
};

}  // namespace treadle::attention::backward::sm90
