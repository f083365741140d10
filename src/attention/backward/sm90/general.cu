#include "attention/backward/sm90/backward.cuh"
#include "attention/backward/sm90/rows.h"

namespace treadle::attention::backward::sm90 {

struct General64 {
  static constexpr Shape shape{.head_dim = 64, .general = true};
};
constinit const Kernel<Problem> d64_general = backward_row<General64>("sm90_d64_general");

struct General128 {
  static constexpr Shape shape{.head_dim = 128, .general = true};
};
constinit const Kernel<Problem> d128_general = backward_row<General128>("sm90_d128_general");

}  // namespace treadle::attention::backward::sm90
