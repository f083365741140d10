// The plain kernels whose sums take 192 registers. ptxas keeps a few loop constants in local
// memory, which costs far less than a smaller tile, so this file alone is built without its spill
// warning.
#include "attention/kernels.h"
#include "attention/sm80/forward.cuh"

namespace treadle::attention {
namespace sm80 {

struct D128 {
  static constexpr Shape shape{.head_dim = 128, .strips = 2};
};

struct D192V128 {
  static constexpr Shape shape{.head_dim = 192, .value_dim = 128, .strips = 2};
};

}  // namespace sm80

constinit const Kernel<Problem> sm80_d128 = sm80::forward_row<sm80::D128>("sm80_d128");
constinit const Kernel<Problem> sm80_d192_v128 =
    sm80::forward_row<sm80::D192V128>("sm80_d192_v128");

}  // namespace treadle::attention
