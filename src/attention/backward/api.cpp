// The C entry points of `attention_backward`. The forward call is checked as it was when it ran.
#include <array>

#include "attention/backward/kernels.h"
#include "attention/inputs.h"
#include "core/like.h"
#include "core/operation.h"
#include "core/overlap.h"

namespace treadle::attention::backward {
namespace {

// The input's last axis is number `last_axis` of [sequence, head, query, key].
ScoreGradient score_gradient_of(const Tensor& gradient, const Tensor& input, int last_axis) {
  if (!gradient) return {};
  require(static_cast<bool>(input), gradient.name, " is asked for, but its input is not given");
  require_dtype(gradient, DType::float32);
  require_shape(gradient, input.sizes());
  const auto stride = [&](int axis) {
    return axis <= last_axis ? stride_from_end(gradient, last_axis - axis + 1) : 0;
  };
  const auto size = [&](int axis) {
    const int64_t count = axis <= last_axis ? size_from_end(gradient, last_axis - axis + 1) : 1;
    return count_of(gradient, count, "elements along an axis");
  };
  return {reinterpret_cast<float*>(gradient.data),
          stride(0),
          stride(1),
          stride(2),
          stride(3),
          size(0),
          size(1),
          size(2),
          size(3)};
}

Problem validate(const treadle_attention_backward_args& args, const TensorReader& reader) {
  const treadle_attention_args forward = read_struct(args.forward, "forward", defaults);
  const auto refuse = [](bool is_given, const char* option) {
    if (is_given) fail(TREADLE_UNSUPPORTED, option, " has no backward pass");
  };
  refuse(forward.page_table != nullptr, "a call with page_table");
  refuse(forward.k_quantization.format != TREADLE_CACHE_PLAIN, "a quantized k");
  refuse(forward.v_quantization.format != TREADLE_CACHE_PLAIN, "a quantized v");
  const Inputs inputs(forward, forward.v, reader);
  const Tensor out = reader.required(forward.out, "out");
  const Tensor lse = reader.required(forward.lse, "lse");
  attention::Problem call = problem_of(forward, inputs, out, lse, reader);
  call.splits = 0;
  call.batch_invariant = false;

  const Tensor d_out = reader.required(args.d_out, "d_out");
  const Tensor d_lse = reader.optional(args.d_lse, "d_lse");
  const std::array gradients{reader.required(args.dq, "dq"), reader.required(args.dk, "dk"),
                             reader.required(args.dv, "dv"), reader.optional(args.d_bias, "d_bias"),
                             reader.optional(args.d_sinks, "d_sinks")};
  const auto& [dq, dk, dv, d_bias, d_sinks] = gradients;
  require_like(d_out, out);
  if (d_lse) require_like(d_lse, lse);
  require_like(dq, inputs.q);
  require_like(dk, inputs.k.values);
  require_like(dv, inputs.v.values);
  const Problem problem{.forward = call,
                        .d_out = view_of(d_out),
                        .d_lse = lse_view_of(d_lse),
                        .dq = view_of(dq),
                        .dk = view_of(dk),
                        .dv = view_of(dv),
                        .d_bias = score_gradient_of(d_bias, inputs.options.bias, 3),
                        .d_sinks = score_gradient_of(d_sinks, inputs.options.sinks, 1),
                        .deterministic = forward.deterministic != 0};

  for (size_t at = 0; at < gradients.size() && !reader.planning(); ++at) {
    inputs.require_no_overlap_with(gradients[at]);
    require_no_overlap(gradients[at], {&out, &lse, &d_out, &d_lse});
    for (size_t other = 0; other < at; ++other) {
      require_no_overlap(gradients[at], {&gradients[other]});
    }
  }
  return problem;
}

constexpr Operation<treadle_attention_backward_args, Problem> operation{
    .name = "attention_backward", .defaults = {}, .validate = validate, .kernels = kernels};

}  // namespace
}  // namespace treadle::attention::backward

void treadle_attention_backward_args_init(treadle_attention_backward_args* args,
                                          size_t struct_size) {
  treadle::attention::backward::operation.init(args, struct_size);
}

treadle_status treadle_attention_backward_plan(treadle_context* context,
                                               const treadle_attention_backward_args* args,
                                               treadle_plan* plan) {
  return treadle::attention::backward::operation.plan(context, args, plan);
}

treadle_status treadle_attention_backward(treadle_context* context,
                                          const treadle_attention_backward_args* args,
                                          const treadle_launch* launch) {
  return treadle::attention::backward::operation.run(context, args, launch);
}
