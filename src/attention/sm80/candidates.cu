// Other tile shapes, to be raced against the chosen ones.
#include "attention/kernels.h"
#include "attention/sm80/forward.cuh"

namespace treadle::attention {
namespace sm80 {

struct D64K128 {
  static constexpr Shape shape{.head_dim = 64, .strips = 2, .key_rows = 128};
};

struct D64B3 {
  static constexpr Shape shape{.head_dim = 64, .strips = 2, .stages = 2, .blocks_per_sm = 3};
};

struct D64K128S2 {
  static constexpr Shape shape{.head_dim = 64, .strips = 2, .key_rows = 128, .stages = 2};
};

struct D128K32S2 {
  static constexpr Shape shape{.head_dim = 128, .strips = 2, .key_rows = 32, .stages = 2};
};

struct D128S2 {
  static constexpr Shape shape{.head_dim = 128, .strips = 2, .stages = 2};
};

}  // namespace sm80

constinit const Kernel<Problem> sm80_d64_k128 = sm80::forward_row<sm80::D64K128>("sm80_d64_k128");
constinit const Kernel<Problem> sm80_d64_b3 = sm80::forward_row<sm80::D64B3>("sm80_d64_b3");
constinit const Kernel<Problem> sm80_d64_k128_s2 =
    sm80::forward_row<sm80::D64K128S2>("sm80_d64_k128_s2");
constinit const Kernel<Problem> sm80_d128_k32_s2 =
    sm80::forward_row<sm80::D128K32S2>("sm80_d128_k32_s2");
constinit const Kernel<Problem> sm80_d128_s2 = sm80::forward_row<sm80::D128S2>("sm80_d128_s2");

}  // namespace treadle::attention
