#include "attention/kernels.h"
#include "attention/sm90/forward.cuh"

namespace treadle::attention {

struct D64 {
  static constexpr sm90::Shape shape{
      .head_dim = 64, .consumers = 4, .key_rows = 64, .stages = 4, .query_stages = 2};
};
constinit const Kernel<Problem> sm90_d64 = sm90::forward_row<D64>("sm90_d64");

}  // namespace treadle::attention
