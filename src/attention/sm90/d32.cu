#include "attention/kernels.h"
#include "attention/sm90/forward.cuh"

namespace treadle::attention {

struct D32 {
  static constexpr sm90::Shape shape{.head_dim = 32,
                                     .consumers = 2,
                                     .key_rows = 64,
                                     .stages = 4,
                                     .blocks_per_sm = 2,
                                     .queries_in_registers = true,
                                     .turns = false};
};
constinit const Kernel<Problem> sm90_d32 = sm90::forward_row<D32>("sm90_d32");

}  // namespace treadle::attention
