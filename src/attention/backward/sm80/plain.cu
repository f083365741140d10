// The kernels for aligned rows, and no options that act on single scores.
#include "attention/backward/sm80/backward.cuh"
#include "attention/backward/sm80/rows.h"

namespace treadle::attention::backward::sm80 {

struct D64 {
  static constexpr Shape shape{.head_dim = 64, .key_rows = 128};
};
constinit const Kernel<Problem> d64 = backward_row<D64>("sm80_d64");

struct D128 {
  static constexpr Shape shape{.head_dim = 128, .dq = {32, 64}};
};
constinit const Kernel<Problem> d128 = backward_row<D128>("sm80_d128");

struct D256 {
  static constexpr Shape shape{
      .head_dim = 256, .query_rows = 32, .key_rows = 32, .scores = {16, 16}, .dq = {64, 32}};
};
constinit const Kernel<Problem> d256 = backward_row<D256>("sm80_d256");

}  // namespace treadle::attention::backward::sm80
