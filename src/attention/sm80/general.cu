// The kernels for any layout, scale and option.
#include "attention/sm80/forward.cuh"
#include "attention/sm80/rows.h"

namespace treadle::attention::sm80 {

struct GeneralD64 {
  static constexpr Shape shape{.head_dim = 64, .blocks_per_sm = 3, .general = true};
};
constinit const Kernel<Problem> d64_general = forward_row<GeneralD64>("sm80_d64_general");

struct GeneralD128 {
  static constexpr Shape shape{.head_dim = 128, .general = true};
};
constinit const Kernel<Problem> d128_general = forward_row<GeneralD128>("sm80_d128_general");

struct GeneralD256 {
  static constexpr Shape shape{.head_dim = 256, .key_rows = 32, .general = true};
};
constinit const Kernel<Problem> d256_general = forward_row<GeneralD256>("sm80_d256_general");

struct GeneralD512 {
  static constexpr Shape shape{
      .head_dim = 512, .value_dim = 256, .warps = 2, .key_rows = 32, .general = true};
};
constinit const Kernel<Problem> d512_general = forward_row<GeneralD512>("sm80_d512_general");

}  // namespace treadle::attention::sm80
