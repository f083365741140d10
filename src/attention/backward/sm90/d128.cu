#include "attention/backward/sm90/backward.cuh"
#include "attention/backward/sm90/rows.h"

namespace treadle::attention::backward::sm90 {

struct D128 {
  static constexpr Shape shape{.head_dim = 128};
};
constinit const Kernel<Problem> d128 = backward_row<D128>("sm90_d128");

}  // namespace treadle::attention::backward::sm90
