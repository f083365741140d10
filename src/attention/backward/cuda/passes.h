// The small kernels around the main one of a backward pass. All start early (cuda/launch.cuh), and
// let the next kernel do so.
#pragma once

#include <cstdint>

#include "attention/backward/cuda/scratch.h"
#include "core/context.h"

namespace treadle::attention::backward {

// For a row's `prepare`.
void load_passes();

// Fills in `terms`, zeroes `sums`, `counters` and d_bias, and flags bad offsets and lengths. For a
// kernel that `rounds_sums` it leaves those, and zeroes the other rows of dq, which must be in
// packs.
void start_pass(const Problem& problem, const Scratch& scratch, const Launch& launch);

// How the channels lie in a row of `Scratch::sums`.
enum class SumOrder : uint8_t {
  natural,
  by_eights,  // of every 32, channel 8 j + i is at 4 i + j
  panels,     // as `Panels` says
};

// Writes d_sinks and, if there are `sums` to round, every row of dq.
void finish_pass(const Problem& problem, const Scratch& scratch, const Launch& launch,
                 SumOrder order = SumOrder::natural);

}  // namespace treadle::attention::backward
