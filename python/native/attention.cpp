// The bindings of attention, of its weights, and of merging its results.
#include <algorithm>

#include "arguments.h"
#include "operations.h"

namespace treadle::python {
namespace {

constexpr Choice alignments[] = {{"bottom_right", TREADLE_ALIGN_BOTTOM_RIGHT},
                                 {"top_left", TREADLE_ALIGN_TOP_LEFT}};

// ---- Attention ---------------------------------------------------------------------------------

// In C, a negative side means what None does here.
int64_t window_side(const Call& call, PyObject* side) {
  if (side == Py_None) return TREADLE_WINDOW_OPEN;
  const int64_t keys = call.integer(side, "window");
  if (keys >= 0) return keys;
  call.refuse(TREADLE_INVALID_VALUE, "window",
              "has a side of " + std::to_string(keys) + ", but each must be at least 0, or None");
}

void read_seed(Call& call, PyObject* seed, treadle_attention_args& args) {
  if (PyLong_Check(seed) == 0 && PyObject_HasAttrString(seed, "__dlpack__") != 0) {
    args.seed_tensor = call.input(seed, "seed");
    return;
  }
  if (PyIndex_Check(seed) == 0) {
    call.refuse(TREADLE_INVALID_DTYPE, "seed", "must be an integer, or an array of one int64");
  }
  args.seed = PyLong_AsUnsignedLongLongMask(own(PyNumber_Index(seed)).get());
}

// The rarer options come as one tuple, or as None if all have their defaults.
void read_attention_options(Call& call, PyObject* options, treadle_attention_args& args) {
  if (options == Py_None) return;
  std::array<PyObject*, 21> items{};
  for (Py_ssize_t at = 0; PyObject * &item : items) {
    item = PyTuple_GetItem(options, at++);
    if (item == nullptr) throw ErrorSet{};
  }
  const auto [left, right, block_queries, block_keys, softcap, alibi_slopes, sinks, bias, mask,
              block_mask, dropout, seed, q_lengths, kv_lengths, kv_starts, q_offset, k_offset,
              page_table, num_splits, batch_invariant, deterministic] = items;
  args.window_left = window_side(call, left);
  args.window_right = window_side(call, right);
  args.q_offset = call.integer(q_offset, "q_offset");
  args.k_offset = call.integer(k_offset, "k_offset");
  args.q_lengths = call.optional_input(q_lengths, "q_lengths");
  args.kv_lengths = call.optional_input(kv_lengths, "kv_lengths");
  args.kv_starts = call.optional_input(kv_starts, "kv_starts");
  args.page_table = call.optional_input(page_table, "page_table");
  if (num_splits != Py_None) args.num_splits = call.integer(num_splits, "num_splits");
  args.batch_invariant = call.flag(batch_invariant, "batch_invariant") ? 1 : 0;
  args.deterministic = call.flag(deterministic, "deterministic") ? 1 : 0;
  if (softcap != Py_None) args.softcap = call.real(softcap, "softcap");
  args.alibi_slopes = call.optional_input(alibi_slopes, "alibi_slopes");
  args.bias = call.optional_input(bias, "bias");
  args.mask = call.optional_input(mask, "mask");
  args.block_mask = call.optional_input(block_mask, "block_mask");
  args.block_size[0] = call.integer(block_queries, "block_size");
  args.block_size[1] = call.integer(block_keys, "block_size");
  args.sinks = call.optional_input(sinks, "sinks");
  args.dropout = call.real(dropout, "dropout");
  if (seed != Py_None) {
    read_seed(call, seed, args);
  } else if (args.dropout > 0) {
    read_seed(call, call.new_seed().get(), args);
  }
}

// What follows the keys and values: scale, causal, align, both offsets, and the rarer options.
constexpr size_t scoring_arguments = 6;

void read_scoring(Call& call, PyObject* const* arguments, treadle_attention_args& args) {
  const auto [scale, causal, align, cu_seqlens_q, cu_seqlens_k, options] =
      unpack<scoring_arguments>(arguments);
  args.cu_seqlens_q = call.optional_input(cu_seqlens_q, "cu_seqlens_q");
  args.cu_seqlens_k = call.optional_input(cu_seqlens_k, "cu_seqlens_k");
  if (scale != Py_None) args.scale = call.real(scale, "scale");
  args.causal = call.flag(causal, "causal") ? 1 : 0;
  args.align = call.choice(align, "align", alignments);
  read_attention_options(call, options, args);
}

// The forward and the backward pass open with the same arguments.
constexpr size_t shared_arguments = 3 + scoring_arguments;

treadle_attention_args read_attention(Call& call, PyObject* const* arguments) {
  const auto [q, k, v] = unpack<3>(arguments);
  auto args = defaults(treadle_attention_args_init);
  args.q = call.input(q, "q");
  const Cache keys = call.cache(k, "k");
  const Cache values = call.cache(v, "v");
  args.k = keys.values;
  args.v = values.values;
  args.k_quantization = keys.quantization;
  args.v_quantization = values.quantization;
  read_scoring(call, arguments + 3, args);
  return args;
}

Shape lse_shape(const Shape& out, bool is_packed) {
  return is_packed ? Shape{out[-2], out[-3]} : Shape{out[-4], out[-2], out[-3]};
}

Object attention(PyObject* const* arguments) {
  const auto [out_dtype, return_lse, out, lse, kernel] = unpack<5>(arguments + shared_arguments);
  Call call("attention", kernel);
  treadle_attention_args args = read_attention(call, arguments);
  args.out_dtype = args.q->dtype;
  if (out_dtype != Py_None)
    args.out_dtype = dtypes[call.choice(out_dtype, "out_dtype", dtype_names)];

  Shape shape(*args.q);
  shape.set(-1, Cache{args.v, args.v_quantization}.head_dim());
  const Result result = call.output(out, "out", shape, args.out_dtype);
  args.out = result.tensor;

  std::optional<Result> sums;
  if (call.flag(return_lse, "return_lse")) {
    sums = call.output(lse, "lse", lse_shape(shape, args.cu_seqlens_q != nullptr), float32);
    args.lse = sums->tensor;
  }
  return call.finish<treadle_attention_plan, treadle_attention>(args, result, sums);
}

Object attention_backward(PyObject* const* arguments) {
  const auto [out_dtype, d_out, out, lse, d_lse, dq, dk, dv, return_d_bias, d_bias, return_d_sinks,
              d_sinks, kernel] = unpack<13>(arguments + shared_arguments);
  Call call("attention_backward", kernel);
  treadle_attention_args forward = read_attention(call, arguments);
  forward.out = call.input(out, "out");
  forward.lse = call.input(lse, "lse");
  forward.out_dtype = out_dtype == Py_None
                          ? forward.out->dtype
                          : dtypes[call.choice(out_dtype, "out_dtype", dtype_names)];
  auto args = defaults(treadle_attention_backward_args_init);
  args.forward = &forward;
  args.d_out = call.input(d_out, "d_out");
  args.d_lse = call.optional_input(d_lse, "d_lse");

  std::vector<Result> results;
  const auto gradient = [&](PyObject* given, const char* name, const treadle_tensor* input,
                            treadle_dtype dtype) {
    if (input == nullptr) {
      call.refuse(TREADLE_INVALID_VALUE, name, "is asked for, but its input is not given");
    }
    return results.emplace_back(call.output(given, name, Shape(*input), dtype)).tensor;
  };
  args.dq = gradient(dq, "dq", forward.q, forward.q->dtype);
  args.dk = gradient(dk, "dk", forward.k, forward.q->dtype);
  args.dv = gradient(dv, "dv", forward.v, forward.q->dtype);
  if (call.flag(return_d_bias, "return_d_bias")) {
    args.d_bias = gradient(d_bias, "d_bias", forward.bias, float32);
  }
  if (call.flag(return_d_sinks, "return_d_sinks")) {
    args.d_sinks = gradient(d_sinks, "d_sinks", forward.sinks, float32);
  }
  return call.finish<treadle_attention_backward_plan, treadle_attention_backward>(args, results);
}

Object attention_probs(PyObject* const* arguments) {
  const auto [q, k] = unpack<2>(arguments);
  const auto [out_dtype, out, kernel] = unpack<3>(arguments + 2 + scoring_arguments);
  Call call("attention_probs", kernel);
  auto args = defaults(treadle_attention_probs_args_init);
  args.q = call.input(q, "q");
  const Cache keys = call.cache(k, "k");
  args.k = keys.values;
  args.k_quantization = keys.quantization;
  read_scoring(call, arguments + 2, args);
  if (out_dtype != Py_None) {
    args.out_dtype = dtypes[call.choice(out_dtype, "out_dtype", dtype_names)];
  }
  if (args.cu_seqlens_q != nullptr && out == Py_None) {
    call.refuse(TREADLE_INVALID_VALUE, "out",
                "is required for a packed batch, as [batch, heads, most queries, most keys]");
  }

  const Shape queries(*args.q);
  const Shape shape{queries[-4], queries[-2], queries[-3], Shape(*args.k)[-3]};
  const Result result =
      call.output(out, "out", shape, out_dtype != Py_None ? args.out_dtype : args.q->dtype);
  args.out = result.tensor;
  return call.finish<treadle_attention_probs_plan, treadle_attention_probs>(args, result);
}

// ---- Merging -----------------------------------------------------------------------------------

treadle_merge_attention_args read_parts(const Call& call, const std::vector<treadle_tensor>& parts,
                                        const std::vector<treadle_tensor>& sums) {
  if (parts.empty() || parts.size() != sums.size()) {
    call.refuse(TREADLE_INVALID_VALUE, "outs",
                "has " + std::to_string(parts.size()) + " parts and lses has " +
                    std::to_string(sums.size()) + ", but they must have as many, and at least one");
  }
  auto args = defaults(treadle_merge_attention_args_init);
  args.outs = parts.data();
  args.lses = sums.data();
  args.count = static_cast<int64_t>(parts.size());
  return args;
}

Object merge_attention(PyObject* const* arguments) {
  const auto [outs, lses, out_dtype, out, lse, kernel] = unpack<6>(arguments);
  Call call("merge_attention", kernel);
  const std::vector<treadle_tensor> parts = call.inputs(outs, "outs");
  const std::vector<treadle_tensor> sums = call.inputs(lses, "lses");
  auto args = read_parts(call, parts, sums);

  const treadle_dtype dtype = parts[0].dtype;
  const bool alike = std::ranges::all_of(parts, [&](auto& part) { return part.dtype == dtype; });
  const Shape shape(parts[0]);
  const Result first = product_output(call, out, out_dtype, shape, dtype, alike ? dtype : float32);
  const Result second = call.output(lse, "lse", lse_shape(shape, shape.rank() == 3), float32);
  args.out = first.tensor;
  args.lse = second.tensor;
  return call.finish<treadle_merge_attention_plan, treadle_merge_attention>(args, first, second);
}

// `into` has an array or None for each of d_outs and then d_lses, and so has the result.
Object merge_attention_backward(PyObject* const* arguments) {
  const auto [d_out, outs, lses, d_lse, into, kernel] = unpack<6>(arguments);
  Call call("merge_attention_backward", kernel);
  auto args = defaults(treadle_merge_attention_backward_args_init);
  args.d_out = call.input(d_out, "d_out");
  args.d_lse = call.optional_input(d_lse, "d_lse");
  const std::vector<treadle_tensor> parts = call.inputs(outs, "outs");
  const std::vector<treadle_tensor> sums = call.inputs(lses, "lses");
  const auto forward = read_parts(call, parts, sums);
  args.forward = &forward;

  std::vector<Result> results;
  std::vector<treadle_tensor> gradients;
  for (const auto& [name, inputs] : {std::pair{"d_outs[", &parts}, std::pair{"d_lses[", &sums}}) {
    for (size_t at = 0; const treadle_tensor& input : *inputs) {
      PyObject* given = PyTuple_GetItem(into, std::ssize(results));
      if (given == nullptr) throw ErrorSet{};
      const std::string item = std::string(name).append(std::to_string(at++)).append("]");
      results.push_back(call.output(given, item.c_str(), Shape(input), input.dtype));
      gradients.push_back(*results.back().tensor);
    }
  }
  args.d_outs = gradients.data();
  args.d_lses = &gradients[parts.size()];
  return call.finish<treadle_merge_attention_backward_plan, treadle_merge_attention_backward>(
      args, results);
}

}  // namespace

PyMethodDef* attention_operations() {
  static PyMethodDef table[] = {method<attention, 14>("attention"),
                                method<attention_backward, 22>("attention_backward"),
                                method<attention_probs, 11>("attention_probs"),
                                method<merge_attention, 6>("merge_attention"),
                                method<merge_attention_backward, 6>("merge_attention_backward"),
                                {}};
  return table;
}

}  // namespace treadle::python
