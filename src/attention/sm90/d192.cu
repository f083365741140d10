#include "attention/sm90/forward.cuh"
#include "attention/sm90/rows.h"

namespace treadle::attention::sm90 {

struct D192V128 {
  static constexpr Shape shape{
      .head_dim = 192, .value_dim = 128, .consumers = 2, .key_rows = 128, .staged_output = false};
};
constinit const Kernel<Problem> d192_v128 = forward_row<D192V128>("sm90_d192_v128");

struct D192 {
  static constexpr Shape shape{
      .head_dim = 192, .consumers = 2, .key_rows = 96, .staged_output = false};
};
constinit const Kernel<Problem> d192 = forward_row<D192>("sm90_d192");

}  // namespace treadle::attention::sm90
