// The plain kernels that have registers to spare.
#include "attention/sm80/forward.cuh"
#include "attention/sm80/rows.h"

namespace treadle::attention::sm80 {

struct D32 {
  static constexpr Shape shape{.head_dim = 32, .strips = 2, .stages = 2, .blocks_per_sm = 3};
};
constinit const Kernel<Problem> d32 = forward_row<D32>("sm80_d32");

struct D64 {
  static constexpr Shape shape{
      .head_dim = 64, .strips = 2, .stages = 2, .queries_in_registers = true};
};
constinit const Kernel<Problem> d64 = forward_row<D64>("sm80_d64");

struct D96 {
  static constexpr Shape shape{.head_dim = 96, .strips = 2};
};
constinit const Kernel<Problem> d96 = forward_row<D96>("sm80_d96");

struct D192 {
  static constexpr Shape shape{.head_dim = 192, .warps = 8, .blocks_per_sm = 1};
};
constinit const Kernel<Problem> d192 = forward_row<D192>("sm80_d192");

struct D256 {
  static constexpr Shape shape{.head_dim = 256};
};
constinit const Kernel<Problem> d256 = forward_row<D256>("sm80_d256");

}  // namespace treadle::attention::sm80
