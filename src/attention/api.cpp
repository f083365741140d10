// The C entry points of `attention` and `attention_probs`.
#include <algorithm>
#include <array>

#include "attention/inputs.h"
#include "attention/kernels.h"
#include "attention/probs/kernels.h"
#include "core/operation.h"
#include "core/overlap.h"

namespace treadle::attention {
namespace {

Problem validate(const treadle_attention_args& args, const TensorReader& reader) {
  const Inputs inputs(args, args.v, reader);
  const Tensor out = reader.required(args.out, "out");
  const Tensor lse = reader.optional(args.lse, "lse");
  const Problem problem = problem_of(args, inputs, out, lse, reader);
  if (!reader.planning()) {
    inputs.require_no_overlap_with(out);
    inputs.require_no_overlap_with(lse);
    require_no_overlap(lse, {&out});
  }
  return problem;
}

// A packed batch's weights may have any room for queries and keys that its sequences fit in.
void check_weights(const Tensor& out, const Problem& call, const TensorReader& reader) {
  const bool is_free = call.packed && out.rank == 4;
  require_shape(out, std::array<int64_t, 4>{call.batch, call.heads,
                                            is_free ? out.shape[2] : call.queries.rows,
                                            is_free ? out.shape[3] : call.keys.rows});
  if (!call.packed || !reader.can_read_values()) return;
  for (int index = 0; index < call.batch; ++index) {
    const Sequence sequence = call.sequence(index);
    require(sequence.queries.count <= out.shape[2] && sequence.keys.count <= out.shape[3],
            "out has shape ", out.sizes(), ", which is too short for sequence ", index, " with ",
            sequence.queries.count, " queries and ", sequence.keys.count, " keys");
  }
}

probs::Problem validate_probs(const treadle_attention_args& args, const TensorReader& reader) {
  require(args.v == nullptr && args.lse == nullptr, "v and lse must be null");
  const auto refuse = [](bool is_given, const char* option) {
    if (is_given) fail(TREADLE_UNSUPPORTED, option, " is not supported");
  };
  refuse(args.page_table != nullptr, "page_table");
  refuse(args.k_quantization.format != TREADLE_CACHE_PLAIN, "a quantized k");
  refuse(args.num_splits != 0, "num_splits");
  refuse(args.batch_invariant != 0, "batch_invariant");
  const Inputs inputs(args, args.k, reader);
  const Tensor out = reader.required(args.out, "out");
  Problem call = problem_of(args, inputs, reader);
  require_float(out);
  call.out_dtype = out_dtype_of(args, out, out);
  check_weights(out, call, reader);
  if (!reader.planning()) inputs.require_no_overlap_with(out);

  const int queries = count_of(out, out.shape[2], "queries");
  const int keys = count_of(out, out.shape[3], "keys");
  call.out = {.data = out.data,
              .batch_stride = out.stride[0],
              .row_stride = out.stride[2],
              .head_stride = out.stride[1],
              .channel_stride = out.stride[3]};
  call.scores.most_queries = std::min(call.scores.most_queries, queries);
  call.scores.most_keys = std::min(call.scores.most_keys, keys);
  return {call, queries, keys};
}

constexpr Operation<treadle_attention_args, Problem> operation{
    .name = "attention", .defaults = defaults, .validate = validate, .kernels = kernels};

constexpr Operation<treadle_attention_args, probs::Problem> probs_operation{
    .name = "attention_probs",
    .defaults = defaults,
    .validate = validate_probs,
    .kernels = probs::kernels};

}  // namespace
}  // namespace treadle::attention

void treadle_attention_args_init(treadle_attention_args* args, size_t struct_size) {
  treadle::attention::operation.init(args, struct_size);
}

treadle_status treadle_attention_plan(treadle_context* context, const treadle_attention_args* args,
                                      treadle_plan* plan) {
  return treadle::attention::operation.plan(context, args, plan);
}

treadle_status treadle_attention(treadle_context* context, const treadle_attention_args* args,
                                 const treadle_launch* launch) {
  return treadle::attention::operation.run(context, args, launch);
}

void treadle_attention_probs_args_init(treadle_attention_probs_args* args, size_t struct_size) {
  treadle::attention::probs_operation.init(args, struct_size);
}

treadle_status treadle_attention_probs_plan(treadle_context* context,
                                            const treadle_attention_probs_args* args,
                                            treadle_plan* plan) {
  return treadle::attention::probs_operation.plan(context, args, plan);
}

treadle_status treadle_attention_probs(treadle_context* context,
                                       const treadle_attention_probs_args* args,
                                       const treadle_launch* launch) {
  return treadle::attention::probs_operation.run(context, args, launch);
}
