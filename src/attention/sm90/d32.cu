#include "attention/sm90/forward.cuh"
#include "attention/sm90/rows.h"

namespace treadle::attention::sm90 {

struct D32 {
  static constexpr Shape shape{.head_dim = 32,
                               .consumers = 2,
                               .key_rows = 64,
                               .stages = 4,
                               .blocks_per_sm = 2,
                               .queries_in_registers = true,
                               .turns = false};
};
constinit const Kernel<Problem> d32 = forward_row<D32>("sm90_d32");

}  // namespace treadle::attention::sm90
