// How a kernel copies chunks that it reads once.
#pragma once

#include "cuda/instructions.cuh"
#include "cuda/launch.cuh"

namespace treadle::cuda {

// ptxas can encode an illegal instruction for a copy with a cache hint (docs/hopper.md), so only
// machine code that has been run has one.
constexpr Read streaming = compiled_version == 90 ? Read::once : Read::again;

}  // namespace treadle::cuda
