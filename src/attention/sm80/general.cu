// The kernels for any layout, scale and option.
#include "attention/kernels.h"
#include "attention/sm80/forward.cuh"

namespace treadle::attention {
namespace sm80 {

struct GeneralD64 {
  static constexpr Shape shape{.head_dim = 64, .blocks_per_sm = 3, .general = true};
};

struct GeneralD128 {
  static constexpr Shape shape{.head_dim = 128, .general = true};
};

struct GeneralD256 {
  static constexpr Shape shape{.head_dim = 256, .key_rows = 32, .general = true};
};

struct GeneralD512 {
  static constexpr Shape shape{
      .head_dim = 512, .value_dim = 256, .warps = 2, .key_rows = 32, .general = true};
};

}  // namespace sm80

constinit const Kernel<Problem> sm80_general_d64 =
    sm80::forward_row<sm80::GeneralD64>("sm80_general_d64");
constinit const Kernel<Problem> sm80_general_d128 =
    sm80::forward_row<sm80::GeneralD128>("sm80_general_d128");
constinit const Kernel<Problem> sm80_general_d256 =
    sm80::forward_row<sm80::GeneralD256>("sm80_general_d256");
constinit const Kernel<Problem> sm80_general_d512 =
    sm80::forward_row<sm80::GeneralD512>("sm80_general_d512");

}  // namespace treadle::attention
