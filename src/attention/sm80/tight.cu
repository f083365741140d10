// The plain kernels whose sums take 192 registers. ptxas keeps a few loop constants in local
// memory, which costs far less than a smaller tile, so this file alone is built without its spill
// warning.
#include "attention/sm80/forward.cuh"
#include "attention/sm80/rows.h"

namespace treadle::attention::sm80 {

struct D128 {
  static constexpr Shape shape{.head_dim = 128, .strips = 2};
};
constinit const Kernel<Problem> d128 = forward_row<D128>("sm80_d128");

struct D192V128 {
  static constexpr Shape shape{.head_dim = 192, .value_dim = 128, .strips = 2};
};
constinit const Kernel<Problem> d192_v128 = forward_row<D192V128>("sm80_d192_v128");

}  // namespace treadle::attention::sm80
