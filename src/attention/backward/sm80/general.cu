// The kernels for any layout, scale and option.
#include "attention/backward/sm80/backward.cuh"
#include "attention/backward/sm80/rows.h"

namespace treadle::attention::backward::sm80 {

struct GeneralD64 {
  static constexpr Shape shape{.head_dim = 64, .scores = {16, 64}, .dk = {32, 32}, .general = true};
};
constinit const Kernel<Problem> d64_general = backward_row<GeneralD64>("sm80_d64_general");

struct GeneralD128 {
  static constexpr Shape shape{
      .head_dim = 128, .scores = {16, 32}, .dq = {32, 64}, .general = true};
};
constinit const Kernel<Problem> d128_general = backward_row<GeneralD128>("sm80_d128_general");

struct GeneralD256 {
  static constexpr Shape shape{.head_dim = 256,
                               .query_rows = 32,
                               .key_rows = 32,
                               .scores = {16, 32},
                               .dq = {64, 32},
                               .general = true};
};
constinit const Kernel<Problem> d256_general = backward_row<GeneralD256>("sm80_d256_general");

}  // namespace treadle::attention::backward::sm80
