#include "attention/kernels.h"
#include "attention/sm90/forward.cuh"

namespace treadle::attention {

struct D128 {
  static constexpr sm90::Shape shape{
      .head_dim = 128, .consumers = 2, .key_rows = 128, .queries_in_registers = true};
};
constinit const Kernel<Problem> sm90_d128 = sm90::forward_row<D128>("sm90_d128");

}  // namespace treadle::attention
