// The C entry points of `merge_attention`, and the checks that every caller and back end shares.
#include <string>

#include "core/operation.h"
#include "core/overlap.h"
#include "merge/kernels.h"

namespace treadle::merge {
namespace {

// `like` is the first part's out: [batch, row, head, channel], without the batch if it is packed.
void check_part(const Tensor& out, const Tensor& lse, const Tensor& like) {
  require_float(out);
  require_shape(out, like.sizes());
  if (!lse) return;
  const std::array shape{like.shape[0], like.shape[like.rank - 2], like.shape[like.rank - 3]};
  require_dtype(lse, DType::float32);
  require_shape(lse, std::span(shape).last(like.rank - 1));
}

// Counts axes from the last, and gives `absent` beyond the first.
int64_t from_end(const std::array<int64_t, max_rank>& values, int rank, int axis, int64_t absent) {
  return axis < rank ? values[rank - 1 - axis] : absent;
}

// lse is [batch, head, row].
Part part_of(const Tensor& out, const Tensor& lse) {
  const auto stride = [](const Tensor& tensor, int axis) {
    return from_end(tensor.stride, tensor.rank, axis, 0);
  };
  return {.out = {out.data, {stride(out, 0), stride(out, 1), stride(out, 2), stride(out, 3)}},
          .lse = {lse.data, {0, stride(lse, 1), stride(lse, 0), stride(lse, 2)}},
          .dtype = out.dtype};
}

Problem validate(const treadle_merge_attention_args& args, const TensorReader& reader) {
  require(args.outs != nullptr, "outs is required");
  require(args.lses != nullptr, "lses is required");
  require(args.count >= 1 && args.count <= max_parts, "there are ", args.count,
          " parts, but there must be from 1 to ", max_parts);
  const Tensor like = reader.required(args.outs, "outs[0]");
  require((like.rank == 3 || like.rank == 4) && like.shape[like.rank - 1] > 0, "outs[0] has shape ",
          like.sizes(), ", but must be [batch, tokens, heads, head size] or [tokens, heads, head ",
          "size], with a head size of 1 or more");
  require_float(like);
  const Tensor out = reader.required(args.out, "out");
  const Tensor lse = reader.optional(args.lse, "lse");
  check_part(out, lse, like);
  if (!reader.planning()) require_no_overlap(lse, {&out});

  Problem problem{.result = part_of(out, lse), .count = static_cast<int>(args.count)};
  for (int axis = 0; axis < axis_count; ++axis) {
    problem.shape[axis] = from_end(like.shape, like.rank, axis, 1);
  }
  for (int at = 0; at < problem.count; ++at) {
    const std::string subscript = std::string("[").append(std::to_string(at)).append("]");
    const std::string out_name = "outs" + subscript;
    const std::string lse_name = "lses" + subscript;
    const Tensor part_out = reader.required(args.outs + at, out_name.c_str());
    const Tensor part_lse = reader.required(args.lses + at, lse_name.c_str());
    check_part(part_out, part_lse, like);
    if (!reader.planning()) {
      require_no_overlap(out, {&part_out, &part_lse});
      require_no_overlap(lse, {&part_out, &part_lse});
    }
    problem.parts[at] = part_of(part_out, part_lse);
  }
  return problem;
}

constexpr Operation<treadle_merge_attention_args, Problem> operation{
    .name = "merge_attention", .defaults = {}, .validate = validate, .kernels = kernels};

}  // namespace
}  // namespace treadle::merge

void treadle_merge_attention_args_init(treadle_merge_attention_args* args, size_t struct_size) {
  treadle::merge::operation.init(args, struct_size);
}

treadle_status treadle_merge_attention_plan(treadle_context* context,
                                            const treadle_merge_attention_args* args,
                                            treadle_plan* plan) {
  return treadle::merge::operation.plan(context, args, plan);
}

treadle_status treadle_merge_attention(treadle_context* context,
                                       const treadle_merge_attention_args* args,
                                       const treadle_launch* launch) {
  return treadle::merge::operation.run(context, args, launch);
}
