#include "attention/backward/sm90/backward.cuh"
#include "attention/backward/sm90/rows.h"

namespace treadle::attention::backward::sm90 {

struct D64 {
  static constexpr Shape shape{.head_dim = 64};
};
constinit const Kernel<Problem> d64 = backward_row<D64>("sm90_d64");

}  // namespace treadle::attention::backward::sm90
