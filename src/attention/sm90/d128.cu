#include "attention/sm90/forward.cuh"
#include "attention/sm90/rows.h"

namespace treadle::attention::sm90 {

struct D128Tall {
  static constexpr Shape shape{.head_dim = 128, .consumers = 3, .key_rows = 64, .stages = 4};
};
constinit const Kernel<Problem> d128_tall = forward_row<D128Tall>("sm90_d128_tall");

struct D128 {
  static constexpr Shape shape{
      .head_dim = 128, .consumers = 2, .key_rows = 128, .queries_in_registers = true};
};
constinit const Kernel<Problem> d128 = forward_row<D128>("sm90_d128");

}  // namespace treadle::attention::sm90
