#include "attention/kernels.h"
#include "attention/sm90/forward.cuh"

namespace treadle::attention {

struct D256 {
  static constexpr sm90::Shape shape{
      .head_dim = 256, .consumers = 2, .key_rows = 64, .staged_output = false};
};
constinit const Kernel<Problem> sm90_d256 = sm90::forward_row<D256>("sm90_d256");

}  // namespace treadle::attention
