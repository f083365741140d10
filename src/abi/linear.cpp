// The C entry points of `linear` and `gated_linear`, whose weights are dense or quantized.
#include <cstddef>

#include "matmul/api.h"
#include "quantized/api.h"

namespace {

// Whether a caller's struct, which has not been checked yet, holds the pointer at `offset`.
template <class Args>
bool holds(const Args* args, size_t offset) {
  return args != nullptr && args->struct_size >= offset + sizeof(void*) &&
         args->struct_size <= treadle::largest_struct_size;
}

bool is_quantized(const treadle_linear_args* args) {
  return holds(args, offsetof(treadle_linear_args, quantized_weight)) &&
         args->quantized_weight != nullptr;
}

bool is_quantized(const treadle_gated_linear_args* args) {
  return holds(args, offsetof(treadle_gated_linear_args, quantized_up)) &&
         (args->quantized_gate != nullptr || args->quantized_up != nullptr);
}

}  // namespace

void treadle_linear_args_init(treadle_linear_args* args, size_t struct_size) {
  treadle::matmul::linear.init(args, struct_size);
}

treadle_status treadle_linear_plan(treadle_context* context, const treadle_linear_args* args,
                                   treadle_plan* plan) {
  return is_quantized(args) ? treadle::quantized::linear.plan(context, args, plan)
                            : treadle::matmul::linear.plan(context, args, plan);
}

treadle_status treadle_linear(treadle_context* context, const treadle_linear_args* args,
                              const treadle_launch* launch) {
  return is_quantized(args) ? treadle::quantized::linear.run(context, args, launch)
                            : treadle::matmul::linear.run(context, args, launch);
}

void treadle_gated_linear_args_init(treadle_gated_linear_args* args, size_t struct_size) {
  treadle::matmul::gated_linear.init(args, struct_size);
}

treadle_status treadle_gated_linear_plan(treadle_context* context,
                                         const treadle_gated_linear_args* args,
                                         treadle_plan* plan) {
  return is_quantized(args) ? treadle::quantized::gated_linear.plan(context, args, plan)
                            : treadle::matmul::gated_linear.plan(context, args, plan);
}

treadle_status treadle_gated_linear(treadle_context* context, const treadle_gated_linear_args* args,
                                    const treadle_launch* launch) {
  return is_quantized(args) ? treadle::quantized::gated_linear.run(context, args, launch)
                            : treadle::matmul::gated_linear.run(context, args, launch);
}
