// The C entry points of `linear` and `gated_linear`, whose weights are dense or quantized.
#include "matmul/api.h"
#include "quantized/api.h"

namespace {

// The pointer is the caller's, and has not been checked.
template <class Args>
bool has_every_field(const Args* args) {
  return args != nullptr && args->struct_size >= sizeof(Args) &&
         args->struct_size <= treadle::largest_struct_size;
}

bool is_quantized(const treadle_linear_args* args) {
  return has_every_field(args) && args->quantized_weight != nullptr;
}

bool is_quantized(const treadle_gated_linear_args* args) {
  return has_every_field(args) &&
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
