// The decoding kernels' rows of attention's table.
#pragma once

#include "attention/decode/plan.h"
#include "core/kernel.h"

namespace treadle::attention::decode {

extern const Kernel<Problem> d64, d128, d256;

// Runs one of them on the sequences with few queries alone.
void run_short_sequences(const Problem& problem, const Launch& launch, Shape shape);

}  // namespace treadle::attention::decode
