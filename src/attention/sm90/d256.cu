#include "attention/sm90/forward.cuh"
#include "attention/sm90/rows.h"

namespace treadle::attention::sm90 {

struct D256 {
  static constexpr Shape shape{
      .head_dim = 256, .consumers = 2, .key_rows = 64, .staged_output = false, .turns = false};
};
constinit const Kernel<Problem> d256 = forward_row<D256>("sm90_d256");

}  // namespace treadle::attention::sm90
