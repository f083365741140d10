// The plain kernels that have registers to spare.
#include "attention/kernels.h"
#include "attention/sm80/forward.cuh"

namespace treadle::attention {
namespace sm80 {

struct D32 {
  static constexpr Shape shape{.head_dim = 32, .strips = 2, .stages = 2, .blocks_per_sm = 3};
};

struct D64 {
  static constexpr Shape shape{
      .head_dim = 64, .strips = 2, .stages = 2, .queries_in_registers = true};
};

struct D96 {
  static constexpr Shape shape{.head_dim = 96, .strips = 2};
};

struct D192 {
  static constexpr Shape shape{.head_dim = 192, .warps = 8, .blocks_per_sm = 1};
};

struct D256 {
  static constexpr Shape shape{.head_dim = 256};
};

}  // namespace sm80

constinit const Kernel<Problem> sm80_d32 = sm80::forward_row<sm80::D32>("sm80_d32");
constinit const Kernel<Problem> sm80_d64 = sm80::forward_row<sm80::D64>("sm80_d64");
constinit const Kernel<Problem> sm80_d96 = sm80::forward_row<sm80::D96>("sm80_d96");
constinit const Kernel<Problem> sm80_d192 = sm80::forward_row<sm80::D192>("sm80_d192");
constinit const Kernel<Problem> sm80_d256 = sm80::forward_row<sm80::D256>("sm80_d256");

}  // namespace treadle::attention
