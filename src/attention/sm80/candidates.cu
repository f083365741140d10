// Other tile shapes, to be raced against the chosen ones.
#include "attention/sm80/forward.cuh"
#include "attention/sm80/rows.h"

namespace treadle::attention::sm80 {

struct D64K128 {
  static constexpr Shape shape{.head_dim = 64, .strips = 2, .key_rows = 128};
};
constinit const Kernel<Problem> d64_k128 = forward_row<D64K128>("sm80_d64_k128");

struct D64B3 {
  static constexpr Shape shape{.head_dim = 64, .strips = 2, .stages = 2, .blocks_per_sm = 3};
};
constinit const Kernel<Problem> d64_b3 = forward_row<D64B3>("sm80_d64_b3");

struct D64K128S2 {
  static constexpr Shape shape{.head_dim = 64, .strips = 2, .key_rows = 128, .stages = 2};
};
constinit const Kernel<Problem> d64_k128_s2 = forward_row<D64K128S2>("sm80_d64_k128_s2");

struct D128K32S2 {
  static constexpr Shape shape{.head_dim = 128, .strips = 2, .key_rows = 32, .stages = 2};
};
constinit const Kernel<Problem> d128_k32_s2 = forward_row<D128K32S2>("sm80_d128_k32_s2");

struct D128S2 {
  static constexpr Shape shape{.head_dim = 128, .strips = 2, .stages = 2};
};
constinit const Kernel<Problem> d128_s2 = forward_row<D128S2>("sm80_d128_s2");

}  // namespace treadle::attention::sm80
