// What plans and launches must know of shared memory.
#pragma once

namespace treadle::cuda {

// The system's, for each block, from Ampere on.
inline constexpr int reserved_shared_bytes = 1 << 10;

}  // namespace treadle::cuda
