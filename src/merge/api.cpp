// The C entry points of `merge_attention` and its backward pass, and the checks that they share.
#include <array>
#include <string>
#include <vector>

#include "core/operation.h"
#include "core/overlap.h"
#include "merge/backward/kernels.h"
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

// One array of tensors among the arguments, whose items are named like "outs[2]".
class List {
 public:
  List(const treadle_tensor* items, int64_t count, const char* name, const TensorReader& reader) {
    require(items != nullptr, name, " is required");
    require(count >= 1 && count <= max_parts, "there are ", count,
            " parts, but there must be from 1 to ", max_parts);
    tensors_.reserve(count);
    for (int at = 0; at < count; ++at) {
      names_[at].append(name).append("[").append(std::to_string(at)).append("]");
      tensors_.push_back(reader.required(items + at, names_[at].c_str()));
    }
  }
  List(const List&) = delete;
  List& operator=(const List&) = delete;

  const std::vector<Tensor>& tensors() const { return tensors_; }
  const Tensor& operator[](int at) const { return tensors_[at]; }

 private:
  std::array<std::string, max_parts> names_;
  std::vector<Tensor> tensors_;
};

// `out` and `lse` are the results, or their gradients.
Problem problem_of(const List& outs, const List& lses, const Tensor& out, const Tensor& lse) {
  const Tensor& like = outs[0];
  require((like.rank == 3 || like.rank == 4) && like.shape[like.rank - 1] > 0, "outs[0] has shape ",
          like.sizes(), ", but must be [batch, tokens, heads, head size] or [tokens, heads, head ",
          "size], with a head size of 1 or more");
  require_float(like);
  check_part(out, lse, like);

  Problem problem{.result = part_of(out, lse), .count = static_cast<int>(outs.tensors().size())};
  for (int axis = 0; axis < axis_count; ++axis) {
    problem.shape[axis] = from_end(like.shape, like.rank, axis, 1);
  }
  for (int at = 0; at < problem.count; ++at) {
    check_part(outs[at], lses[at], like);
    problem.parts[at] = part_of(outs[at], lses[at]);
  }
  return problem;
}

Problem validate(const treadle_merge_attention_args& args, const TensorReader& reader) {
  const List outs(args.outs, args.count, "outs", reader);
  const List lses(args.lses, args.count, "lses", reader);
  const Tensor out = reader.required(args.out, "out");
  const Tensor lse = reader.optional(args.lse, "lse");
  const Problem problem = problem_of(outs, lses, out, lse);
  if (reader.planning()) return problem;
  require_no_overlap(lse, {&out});
  for (int at = 0; at < problem.count; ++at) {
    require_no_overlap(out, {&outs[at], &lses[at]});
    require_no_overlap(lse, {&outs[at], &lses[at]});
  }
  return problem;
}

backward::Problem validate_backward(const treadle_merge_attention_backward_args& args,
                                    const TensorReader& reader) {
  const Tensor d_out = reader.required(args.d_out, "d_out");
  const Tensor d_lse = reader.optional(args.d_lse, "d_lse");
  const auto forward = read_struct(args.forward, "forward");
  const List outs(forward.outs, forward.count, "outs", reader);
  const List lses(forward.lses, forward.count, "lses", reader);
  const List d_outs(args.d_outs, forward.count, "d_outs", reader);
  const List d_lses(args.d_lses, forward.count, "d_lses", reader);

  backward::Problem problem{.forward = problem_of(outs, lses, d_out, d_lse)};
  problem.end = problem.forward.count;
  for (int at = 0; at < problem.end; ++at) {
    require_same_dtype(d_outs[at], outs[at]);
    check_part(d_outs[at], d_lses[at], outs[at]);
    problem.d_parts[at] = part_of(d_outs[at], d_lses[at]);
  }
  if (reader.planning()) return problem;
  for (int at = 0; at < problem.end; ++at) {
    require_no_overlap(d_outs[at], {&d_out, &d_lse});
    require_no_overlap(d_lses[at], {&d_out, &d_lse, &d_outs[at]});
    for (const Tensor* gradient : {&d_outs[at], &d_lses[at]}) {
      for (int other = 0; other < problem.end; ++other) {
        require_no_overlap(*gradient, {&outs[other], &lses[other]});
        if (other < at) require_no_overlap(*gradient, {&d_outs[other], &d_lses[other]});
      }
    }
  }
  return problem;
}

constexpr Operation<treadle_merge_attention_args, Problem> operation{
    .name = "merge_attention", .defaults = {}, .validate = validate, .kernels = kernels};

constexpr Operation<treadle_merge_attention_backward_args, backward::Problem> backward_operation{
    .name = "merge_attention_backward",
    .defaults = {},
    .validate = validate_backward,
    .kernels = backward::kernels};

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

void treadle_merge_attention_backward_args_init(treadle_merge_attention_backward_args* args,
                                                size_t struct_size) {
  treadle::merge::backward_operation.init(args, struct_size);
}

treadle_status treadle_merge_attention_backward_plan(
    treadle_context* context, const treadle_merge_attention_backward_args* args,
    treadle_plan* plan) {
  return treadle::merge::backward_operation.plan(context, args, plan);
}

treadle_status treadle_merge_attention_backward(treadle_context* context,
                                                const treadle_merge_attention_backward_args* args,
                                                const treadle_launch* launch) {
  return treadle::merge::backward_operation.run(context, args, launch);
}
