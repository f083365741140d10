#include "attention/sm90/forward.cuh"
#include "attention/sm90/rows.h"

namespace treadle::attention::sm90 {

struct D64Tall {
  static constexpr Shape shape{.head_dim = 64,
                               .consumers = 4,
                               .key_rows = 64,
                               .stages = 6,
                               .query_stages = 2,
                               .turns = false};
};
constinit const Kernel<Problem> d64_tall = forward_row<D64Tall>("sm90_d64_tall");

struct D64 {
  static constexpr Shape shape{.head_dim = 64,
                               .consumers = 1,
                               .key_rows = 128,
                               .blocks_per_sm = 2,
                               .queries_in_registers = true};
};
constinit const Kernel<Problem> d64 = forward_row<D64>("sm90_d64");

}  // namespace treadle::attention::sm90
