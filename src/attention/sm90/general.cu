#include "attention/sm90/mixed.cuh"
#include "attention/sm90/rows.h"

namespace treadle::attention::sm90 {

struct General64 {
  static constexpr Shape shape{.head_dim = 64,
                               .consumers = 2,
                               .key_rows = 128,
                               .stages = 3,
                               .query_stages = 2,
                               .general = true};
};
constinit const Kernel<Problem> d64_general = forward_row<General64>("sm90_d64_general");
constinit const Kernel<Problem> mixed_d64 = mixed_row<General64>("sm90_mixed_d64");

struct General128 {
  static constexpr Shape shape{.head_dim = 128, .consumers = 2, .key_rows = 128, .general = true};
};
constinit const Kernel<Problem> d128_general = forward_row<General128>("sm90_d128_general");
constinit const Kernel<Problem> mixed_d128 = mixed_row<General128>("sm90_mixed_d128");

struct General256 {
  static constexpr Shape shape{
      .head_dim = 256, .consumers = 2, .key_rows = 64, .staged_output = false, .general = true};
};
constinit const Kernel<Problem> d256_general = forward_row<General256>("sm90_d256_general");
constinit const Kernel<Problem> mixed_d256 = mixed_row<General256>("sm90_mixed_d256");

}  // namespace treadle::attention::sm90
