#include "attention/sm90/forward.cuh"
#include "attention/sm90/rows.h"

namespace treadle::attention::sm90 {

struct D96Tall {
  static constexpr Shape shape{
      .head_dim = 96, .consumers = 3, .key_rows = 64, .stages = 4, .query_stages = 2};
};
constinit const Kernel<Problem> d96_tall = forward_row<D96Tall>("sm90_d96_tall");

struct D96 {
  static constexpr Shape shape{
      .head_dim = 96, .consumers = 2, .key_rows = 128, .stages = 3, .queries_in_registers = true};
};
constinit const Kernel<Problem> d96 = forward_row<D96>("sm90_d96");

}  // namespace treadle::attention::sm90
