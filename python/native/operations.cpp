// Fills each operation's argument struct. The library checks it.
#include "operations.h"

#include <algorithm>

#include "call.h"

namespace treadle::python {
namespace {

constexpr Choice alignments[] = {{"bottom_right", TREADLE_ALIGN_BOTTOM_RIGHT},
                                 {"top_left", TREADLE_ALIGN_TOP_LEFT}};

constexpr Choice activations[] = {{"sigmoid", TREADLE_ACTIVATION_SIGMOID},
                                  {"silu", TREADLE_ACTIVATION_SILU},
                                  {"gelu", TREADLE_ACTIVATION_GELU},
                                  {"gelu_tanh", TREADLE_ACTIVATION_GELU_TANH},
                                  {"gelu_quick", TREADLE_ACTIVATION_GELU_QUICK},
                                  {"relu", TREADLE_ACTIVATION_RELU},
                                  {"swiglu_oai", TREADLE_ACTIVATION_SWIGLU_OAI}};

constexpr Choice precisions[] = {{"exact", TREADLE_PRECISION_EXACT},
                                 {"tf32", TREADLE_PRECISION_TF32},
                                 {"narrow", TREADLE_PRECISION_NARROW}};

constexpr Choice gates[] = {
    {"first", TREADLE_GATE_FIRST}, {"second", TREADLE_GATE_SECOND}, {"even", TREADLE_GATE_EVEN}};

constexpr Choice dtype_names[] = {{"float16", 0}, {"bfloat16", 1}, {"float32", 2}};
constexpr treadle_dtype dtypes[] = {float16, bfloat16, float32};

// The arguments in a form that structured bindings can name.
template <size_t count>
std::array<PyObject*, count> unpack(PyObject* const* arguments) {
  std::array<PyObject*, count> unpacked{};
  std::copy_n(arguments, count, unpacked.begin());
  return unpacked;
}

template <class Args>
Args defaults(void (*init)(Args*, size_t)) {
  Args args;
  init(&args, sizeof args);
  return args;
}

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

// The forward and the backward pass open with the same arguments.
constexpr size_t shared_arguments = 9;

treadle_attention_args read_attention(Call& call, PyObject* const* arguments) {
  const auto [q, k, v, scale, causal, align, cu_seqlens_q, cu_seqlens_k, options] =
      unpack<shared_arguments>(arguments);
  auto args = defaults(treadle_attention_args_init);
  args.q = call.input(q, "q");
  const Cache keys = call.cache(k, "k");
  const Cache values = call.cache(v, "v");
  args.k = keys.values;
  args.v = values.values;
  args.k_quantization = keys.quantization;
  args.v_quantization = values.quantization;
  args.cu_seqlens_q = call.optional_input(cu_seqlens_q, "cu_seqlens_q");
  args.cu_seqlens_k = call.optional_input(cu_seqlens_k, "cu_seqlens_k");
  if (scale != Py_None) args.scale = call.real(scale, "scale");
  args.causal = call.flag(causal, "causal") ? 1 : 0;
  args.align = call.choice(align, "align", alignments);
  read_attention_options(call, options, args);
  return args;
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
    const Shape packed{shape[-2], shape[-3]};
    const Shape dense{shape[-4], shape[-2], shape[-3]};
    sums = call.output(lse, "lse", args.cu_seqlens_q != nullptr ? packed : dense, float32);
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
  const auto [q, k, scale, causal, align, cu_seqlens_q, cu_seqlens_k, options, out_dtype, out,
              kernel] = unpack<11>(arguments);
  Call call("attention_probs", kernel);
  auto args = defaults(treadle_attention_probs_args_init);
  args.q = call.input(q, "q");
  const Cache keys = call.cache(k, "k");
  args.k = keys.values;
  args.k_quantization = keys.quantization;
  args.cu_seqlens_q = call.optional_input(cu_seqlens_q, "cu_seqlens_q");
  args.cu_seqlens_k = call.optional_input(cu_seqlens_k, "cu_seqlens_k");
  if (scale != Py_None) args.scale = call.real(scale, "scale");
  args.causal = call.flag(causal, "causal") ? 1 : 0;
  args.align = call.choice(align, "align", alignments);
  read_attention_options(call, options, args);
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

// ---- Matmul ------------------------------------------------------------------------------------

Result product_output(Call& call, PyObject* out, PyObject* out_dtype, const Shape& shape,
                      treadle_dtype left, treadle_dtype right, const char* option = "out_dtype") {
  if (out_dtype == Py_None) return call.output(out, "out", shape, left == right ? left : float32);
  const int32_t index = call.choice(out_dtype, option, dtype_names);
  const Result result = call.output(out, "out", shape, dtypes[index]);
  if (result.tensor->dtype != dtypes[index]) {
    call.refuse(TREADLE_INVALID_DTYPE, option,
                "is " + std::string(dtype_names[index].name) + ", but out has another dtype");
  }
  return result;
}

Shape product_shape(const Shape& a, const Shape& b) {
  Shape shape = a.rank() >= b.rank() ? a : b;
  for (int axis = -shape.rank(); axis < -2; ++axis) {
    shape.set(axis, a[axis] == 0 || b[axis] == 0 ? 0 : std::max(a[axis], b[axis]));
  }
  shape.set(-2, a[-2]);
  shape.set(-1, b[-1]);
  return shape;
}

Object matmul(PyObject* const* arguments) {
  const auto [a, b, alpha, beta, bias, activation, out_dtype, precision, out, kernel] =
      unpack<10>(arguments);
  Call call("matmul", kernel);
  auto args = defaults(treadle_matmul_args_init);
  args.a = call.input(a, "a");
  args.b = call.input(b, "b");
  args.bias = call.optional_input(bias, "bias");
  args.alpha = call.real(alpha, "alpha");
  args.beta = call.real(beta, "beta");
  if (activation != Py_None) args.activation = call.choice(activation, "activation", activations);
  args.precision = call.choice(precision, "precision", precisions);
  if (args.beta != 0 && out == Py_None) {
    call.refuse(TREADLE_INVALID_VALUE, "out", "is required, since a beta other than 0 reads it");
  }

  const Shape shape = product_shape(Shape(*args.a), Shape(*args.b));
  const Result result = product_output(call, out, out_dtype, shape, args.a->dtype, args.b->dtype);
  args.out = result.tensor;
  return call.finish<treadle_matmul_plan, treadle_matmul>(args, result);
}

Object linear(PyObject* const* arguments) {
  const auto [x, weight, bias, out_dtype, precision, out, kernel] = unpack<7>(arguments);
  Call call("linear", kernel);
  auto args = defaults(treadle_linear_args_init);
  args.x = call.input(x, "x");
  args.weight = call.input(weight, "weight");
  args.bias = call.optional_input(bias, "bias");
  args.precision = call.choice(precision, "precision", precisions);

  Shape shape(*args.x);
  shape.set(-1, Shape(*args.weight)[-2]);
  const Result result =
      product_output(call, out, out_dtype, shape, args.x->dtype, args.weight->dtype);
  args.out = result.tensor;
  return call.finish<treadle_linear_plan, treadle_linear>(args, result);
}

Object gated_linear(PyObject* const* arguments) {
  const auto [x, w_gate, w_up, activation, alpha, limit, out_dtype, precision, out, kernel] =
      unpack<10>(arguments);
  Call call("gated_linear", kernel);
  auto args = defaults(treadle_gated_linear_args_init);
  args.x = call.input(x, "x");
  args.w_gate = call.input(w_gate, "w_gate");
  args.w_up = call.input(w_up, "w_up");
  args.activation = call.choice(activation, "activation", activations);
  args.precision = call.choice(precision, "precision", precisions);
  args.alpha = call.real(alpha, "alpha");
  args.limit = call.real(limit, "limit");

  Shape shape(*args.x);
  shape.set(-1, Shape(*args.w_gate)[-2]);
  const Result result =
      product_output(call, out, out_dtype, shape, args.x->dtype, args.w_gate->dtype);
  args.out = result.tensor;
  return call.finish<treadle_gated_linear_plan, treadle_gated_linear>(args, result);
}

// ---- Quantized weights -------------------------------------------------------------------------

// A weight comes as the fields of its struct: see treadle/_weights.py.
constexpr size_t weight_fields = 7;

treadle_quantized_weight read_weight(Call& call, PyObject* const* arguments, const char* name) {
  const auto [data, suh, svh, type, multiplier, outputs, inputs] = unpack<weight_fields>(arguments);
  const bool is_gguf = suh == Py_None;
  const std::string prefix = std::string(name) + ".";
  return {.struct_size = sizeof(treadle_quantized_weight),
          .format = is_gguf ? TREADLE_WEIGHT_GGUF : TREADLE_WEIGHT_EXL3,
          .type = static_cast<int32_t>(call.integer(type, name)),
          .data = call.input(data, (prefix + (is_gguf ? "blocks" : "trellis")).c_str()),
          .suh = is_gguf ? nullptr : call.input(suh, (prefix + "suh").c_str()),
          .svh = is_gguf ? nullptr : call.input(svh, (prefix + "svh").c_str()),
          .out_features = call.integer(outputs, name),
          .in_features = call.integer(inputs, name),
          .multiplier = static_cast<uint32_t>(call.integer(multiplier, name))};
}

Result layer_output(Call& call, PyObject* out, PyObject* out_dtype, const treadle_tensor& x,
                    const treadle_quantized_weight& weight) {
  Shape shape(x);
  shape.set(-1, weight.out_features);
  return product_output(call, out, out_dtype, shape, x.dtype, x.dtype);
}

Object quantized_linear(PyObject* const* arguments) {
  const auto [bias, out_dtype, precision, out, kernel] = unpack<5>(arguments + 1 + weight_fields);
  Call call("linear", kernel);
  auto args = defaults(treadle_linear_args_init);
  args.x = call.input(arguments[0], "x");
  const treadle_quantized_weight weight = read_weight(call, arguments + 1, "weight");
  args.quantized_weight = &weight;
  args.bias = call.optional_input(bias, "bias");
  args.precision = call.choice(precision, "precision", precisions);

  const Result result = layer_output(call, out, out_dtype, *args.x, weight);
  args.out = result.tensor;
  return call.finish<treadle_linear_plan, treadle_linear>(args, result);
}

Object quantized_gated_linear(PyObject* const* arguments) {
  const auto [activation, alpha, limit, out_dtype, precision, out, kernel] =
      unpack<7>(arguments + 1 + 2 * weight_fields);
  Call call("gated_linear", kernel);
  auto args = defaults(treadle_gated_linear_args_init);
  args.x = call.input(arguments[0], "x");
  const treadle_quantized_weight gate = read_weight(call, arguments + 1, "w_gate");
  const treadle_quantized_weight up = read_weight(call, arguments + 1 + weight_fields, "w_up");
  args.quantized_gate = &gate;
  args.quantized_up = &up;
  args.activation = call.choice(activation, "activation", activations);
  args.precision = call.choice(precision, "precision", precisions);
  args.alpha = call.real(alpha, "alpha");
  args.limit = call.real(limit, "limit");

  const Result result = layer_output(call, out, out_dtype, *args.x, gate);
  args.out = result.tensor;
  return call.finish<treadle_gated_linear_plan, treadle_gated_linear>(args, result);
}

Object dequantize(PyObject* const* arguments) {
  const auto [dtype, rotated, out, kernel] = unpack<4>(arguments + weight_fields);
  Call call("dequantize", kernel);
  auto args = defaults(treadle_dequantize_args_init);
  const treadle_quantized_weight weight = read_weight(call, arguments, "weight");
  args.weight = &weight;
  args.rotated = call.flag(rotated, "rotated") ? 1 : 0;

  const bool is_padded = args.rotated != 0 && weight.format == TREADLE_WEIGHT_EXL3;
  const Shape shape = is_padded ? Shape{Shape(*weight.svh)[-1], Shape(*weight.suh)[-1]}
                                : Shape{weight.out_features, weight.in_features};
  const Result result = product_output(call, out, dtype, shape, float32, float32, "dtype");
  args.out = result.tensor;
  return call.finish<treadle_dequantize_plan, treadle_dequantize>(args, result);
}

// ---- Merging attention, and rotary embedding ----------------------------------------------------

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
  const Shape packed{shape[-2], shape[-3]};
  const Shape dense{shape[-4], shape[-2], shape[-3]};
  const Result first = product_output(call, out, out_dtype, shape, dtype, alike ? dtype : float32);
  const Result second = call.output(lse, "lse", shape.rank() == 3 ? packed : dense, float32);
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

Object rope(PyObject* const* arguments) {
  const auto [x, cos, sin, positions, interleaved, out, kernel] = unpack<7>(arguments);
  Call call("rope", kernel);
  auto args = defaults(treadle_rope_args_init);
  args.x = call.input(x, "x");
  args.cos = call.input(cos, "cos");
  args.sin = call.input(sin, "sin");
  args.positions = call.optional_input(positions, "positions");
  args.interleaved = call.flag(interleaved, "interleaved") ? 1 : 0;

  const Result result = call.output(out, "out", Shape(*args.x), args.x->dtype);
  args.out = result.tensor;
  return call.finish<treadle_rope_plan, treadle_rope>(args, result);
}

Object rope_backward(PyObject* const* arguments) {
  const auto [d_out, cos, sin, positions, interleaved, out, kernel] = unpack<7>(arguments);
  Call call("rope_backward", kernel);
  auto args = defaults(treadle_rope_backward_args_init);
  args.d_out = call.input(d_out, "d_out");
  auto forward = defaults(treadle_rope_args_init);
  forward.cos = call.input(cos, "cos");
  forward.sin = call.input(sin, "sin");
  forward.positions = call.optional_input(positions, "positions");
  forward.interleaved = call.flag(interleaved, "interleaved") ? 1 : 0;
  args.forward = &forward;

  const Result result = call.output(out, "out", Shape(*args.d_out), args.d_out->dtype);
  args.dx = result.tensor;
  return call.finish<treadle_rope_backward_plan, treadle_rope_backward>(args, result);
}

Object cache_append(PyObject* const* arguments) {
  const auto [k, v, k_cache, v_cache, slots, q, cos, sin, positions, interleaved, kernel] =
      unpack<11>(arguments);
  Call call("cache_append", kernel);
  auto args = defaults(treadle_cache_append_args_init);
  args.k = call.input(k, "k");
  args.v = call.input(v, "v");
  const Cache keys = call.cache(k_cache, "k_cache", Access::write);
  const Cache values = call.cache(v_cache, "v_cache", Access::write);
  args.k_cache = keys.values;
  args.v_cache = values.values;
  args.k_quantization = keys.quantization;
  args.v_quantization = values.quantization;
  args.slots = call.input(slots, "slots");
  args.q = q == Py_None ? nullptr : call.written(q, "q");
  args.cos = call.optional_input(cos, "cos");
  args.sin = call.optional_input(sin, "sin");
  args.positions = call.optional_input(positions, "positions");
  args.interleaved = call.flag(interleaved, "interleaved") ? 1 : 0;
  return call.finish<treadle_cache_append_plan, treadle_cache_append>(args, {nullptr, Py_None});
}

// ---- Hadamard ----------------------------------------------------------------------------------

// In C, zero means what None does here.
int64_t block_of(const Call& call, PyObject* block) {
  if (block == Py_None) return 0;
  const int64_t size = call.integer(block, "block");
  if (size == 0) call.refuse(TREADLE_INVALID_VALUE, "block", "is 0, but must be positive or None");
  return size;
}

Object hadamard(PyObject* const* arguments) {
  const auto [x, block, scale, pre, post, transpose, base, out, kernel] = unpack<9>(arguments);
  Call call("hadamard", kernel);
  auto args = defaults(treadle_hadamard_args_init);
  args.x = call.input(x, "x");
  args.pre = call.optional_input(pre, "pre");
  args.post = call.optional_input(post, "post");
  args.base = call.optional_input(base, "base");
  args.transpose = call.flag(transpose, "transpose") ? 1 : 0;
  args.block = block_of(call, block);
  args.scale = call.real(scale, "scale");

  const Result result = call.output(out, "out", Shape(*args.x), args.x->dtype);
  args.out = result.tensor;
  return call.finish<treadle_hadamard_plan, treadle_hadamard>(args, result);
}

Object hadamard_pair(PyObject* const* arguments) {
  const auto [x1, x2, block, scale, pre1, pre2, post1, post2, transpose, base, out1, out2, kernel] =
      unpack<13>(arguments);
  Call call("hadamard_pair", kernel);
  auto args = defaults(treadle_hadamard_pair_args_init);
  args.x[0] = call.input(x1, "x1");
  args.x[1] = call.input(x2, "x2");
  args.pre[0] = call.optional_input(pre1, "pre[0]");
  args.pre[1] = call.optional_input(pre2, "pre[1]");
  args.post[0] = call.optional_input(post1, "post[0]");
  args.post[1] = call.optional_input(post2, "post[1]");
  args.base = call.optional_input(base, "base");
  args.transpose = call.flag(transpose, "transpose") ? 1 : 0;
  args.block = block_of(call, block);
  args.scale = call.real(scale, "scale");

  const Result first = call.output(out1, "out[0]", Shape(*args.x[0]), args.x[0]->dtype);
  const Result second = call.output(out2, "out[1]", Shape(*args.x[1]), args.x[1]->dtype);
  args.out[0] = first.tensor;
  args.out[1] = second.tensor;
  return call.finish<treadle_hadamard_pair_plan, treadle_hadamard_pair>(args, first, second);
}

Object hadamard_quantize(PyObject* const* arguments) {
  static constexpr Choice code_names[] = {{"int8", 0}, {"fp8", 1}, {"float8_e4m3fn", 1}};
  static constexpr treadle_dtype codes[] = {int8, float8};
  const auto [x, dtype, block, pre, values, scales, kernel] = unpack<7>(arguments);
  Call call("hadamard_quantize", kernel);
  auto args = defaults(treadle_hadamard_quantize_args_init);
  args.x = call.input(x, "x");
  args.pre = call.optional_input(pre, "pre");
  args.block = block_of(call, block);

  Shape shape(*args.x);
  const treadle_dtype code = codes[call.choice(dtype, "dtype", code_names)];
  const Result first = call.output(values, "values", shape, code);
  if (first.tensor->dtype != code) {
    call.refuse(
        TREADLE_INVALID_DTYPE, "dtype",
        std::string(code == int8 ? "is int8" : "is fp8") + ", but out[0] has another dtype");
  }
  shape.set(-1, shape[-1] / std::max<int64_t>(args.block != 0 ? args.block : shape[-1], 1));
  const Result second = call.output(scales, "scales", shape, float32);
  args.values = first.tensor;
  args.scales = second.tensor;
  return call.finish<treadle_hadamard_quantize_plan, treadle_hadamard_quantize>(args, first,
                                                                                second);
}

// ---- Gated activations -------------------------------------------------------------------------

// The forward and the backward pass open with the same arguments.
treadle_glu_args read_glu(Call& call, PyObject* const* arguments) {
  const auto [x, dim, activation, gate, alpha, limit] = unpack<6>(arguments);
  auto args = defaults(treadle_glu_args_init);
  args.x = call.input(x, "x");
  args.dim = call.integer(dim, "dim");
  args.activation = call.choice(activation, "activation", activations);
  args.gate = call.choice(gate, "gate", gates);
  args.alpha = call.real(alpha, "alpha");
  args.limit = call.real(limit, "limit");
  return args;
}

Object glu(PyObject* const* arguments) {
  const auto [out, kernel] = unpack<2>(arguments + 6);
  Call call("glu", kernel);
  auto args = read_glu(call, arguments);

  Shape shape(*args.x);
  const int64_t axis = args.dim < 0 ? args.dim : args.dim - shape.rank();
  shape.set(axis, shape[axis] / 2);
  const Result result = call.output(out, "out", shape, args.x->dtype);
  args.out = result.tensor;
  return call.finish<treadle_glu_plan, treadle_glu>(args, result);
}

Object glu_backward(PyObject* const* arguments) {
  const auto [d_out, out, kernel] = unpack<3>(arguments + 6);
  Call call("glu_backward", kernel);
  const auto forward = read_glu(call, arguments);
  auto args = defaults(treadle_glu_backward_args_init);
  args.forward = &forward;
  args.d_out = call.input(d_out, "d_out");

  const Result result = call.output(out, "out", Shape(*forward.x), forward.x->dtype);
  args.dx = result.tensor;
  return call.finish<treadle_glu_backward_plan, treadle_glu_backward>(args, result);
}

Object gated(PyObject* const* arguments) {
  const auto [gate, value, activation, alpha, limit, out, kernel] = unpack<7>(arguments);
  Call call("gated", kernel);
  auto args = defaults(treadle_gated_args_init);
  args.gate = call.input(gate, "gate");
  args.value = call.input(value, "value");
  args.activation = call.choice(activation, "activation", activations);
  args.alpha = call.real(alpha, "alpha");
  args.limit = call.real(limit, "limit");

  const Result result = call.output(out, "out", Shape(*args.gate), args.gate->dtype);
  args.out = result.tensor;
  return call.finish<treadle_gated_plan, treadle_gated>(args, result);
}

Object gated_backward(PyObject* const* arguments) {
  const auto [d_out, gate, value, activation, alpha, limit, d_gate, d_value, kernel] =
      unpack<9>(arguments);
  Call call("gated_backward", kernel);
  auto forward = defaults(treadle_gated_args_init);
  forward.gate = call.input(gate, "gate");
  forward.value = call.optional_input(value, "value");
  forward.activation = call.choice(activation, "activation", activations);
  forward.alpha = call.real(alpha, "alpha");
  forward.limit = call.real(limit, "limit");
  auto args = defaults(treadle_gated_backward_args_init);
  args.forward = &forward;
  args.d_out = call.input(d_out, "d_out");

  const Shape shape(*forward.gate);
  const Result first = call.output(d_gate, "d_gate", shape, forward.gate->dtype);
  std::optional<Result> second;
  if (forward.value != nullptr)
    second = call.output(d_value, "d_value", shape, forward.gate->dtype);
  args.d_gate = first.tensor;
  args.d_value = second ? second->tensor : nullptr;
  return call.finish<treadle_gated_backward_plan, treadle_gated_backward>(args, first, second);
}

// ---- RMS normalisation -------------------------------------------------------------------------

Object rms_norm(PyObject* const* arguments) {
  const auto [x, weight, eps, residual, weight_offset, out, kernel] = unpack<7>(arguments);
  Call call("rms_norm", kernel);
  auto args = defaults(treadle_rms_norm_args_init);
  args.x = call.input(x, "x");
  args.weight = call.input(weight, "weight");
  args.residual = residual == Py_None ? nullptr : call.written(residual, "residual");
  args.eps = call.real(eps, "eps");
  args.weight_offset = call.real(weight_offset, "weight_offset");

  const Result result = call.output(out, "out", Shape(*args.x), args.x->dtype);
  args.out = result.tensor;
  return call.finish<treadle_rms_norm_plan, treadle_rms_norm>(args, result);
}

Object rms_norm_backward(PyObject* const* arguments) {
  const auto [d_out, x, weight, eps, weight_offset, d_residual, return_d_weight, dx, d_weight,
              kernel] = unpack<10>(arguments);
  Call call("rms_norm_backward", kernel);
  auto forward = defaults(treadle_rms_norm_args_init);
  forward.x = call.input(x, "x");
  forward.weight = call.input(weight, "weight");
  forward.eps = call.real(eps, "eps");
  forward.weight_offset = call.real(weight_offset, "weight_offset");
  auto args = defaults(treadle_rms_norm_backward_args_init);
  args.forward = &forward;
  args.d_out = call.input(d_out, "d_out");
  args.d_residual = call.optional_input(d_residual, "d_residual");

  const Result first = call.output(dx, "dx", Shape(*forward.x), forward.x->dtype);
  std::optional<Result> second;
  if (call.flag(return_d_weight, "return_d_weight")) {
    second = call.output(d_weight, "d_weight", Shape(*forward.weight), float32);
  }
  args.dx = first.tensor;
  args.d_weight = second ? second->tensor : nullptr;
  return call.finish<treadle_rms_norm_backward_plan, treadle_rms_norm_backward>(args, first,
                                                                                second);
}

}  // namespace

PyMethodDef* operations() {
  static PyMethodDef table[] = {method<attention, 14>("attention"),
                                method<attention_backward, 22>("attention_backward"),
                                method<attention_probs, 11>("attention_probs"),
                                method<matmul, 10>("matmul"),
                                method<linear, 7>("linear"),
                                method<gated_linear, 10>("gated_linear"),
                                method<quantized_linear, 13>("quantized_linear"),
                                method<quantized_gated_linear, 22>("quantized_gated_linear"),
                                method<dequantize, 11>("dequantize"),
                                method<hadamard, 9>("hadamard"),
                                method<hadamard_pair, 13>("hadamard_pair"),
                                method<hadamard_quantize, 7>("hadamard_quantize"),
                                method<glu, 8>("glu"),
                                method<glu_backward, 9>("glu_backward"),
                                method<gated, 7>("gated"),
                                method<gated_backward, 9>("gated_backward"),
                                method<rms_norm, 7>("rms_norm"),
                                method<rms_norm_backward, 10>("rms_norm_backward"),
                                method<merge_attention, 6>("merge_attention"),
                                method<merge_attention_backward, 6>("merge_attention_backward"),
                                method<rope, 7>("rope"),
                                method<rope_backward, 7>("rope_backward"),
                                method<cache_append, 11>("cache_append"),
                                {}};
  return table;
}

}  // namespace treadle::python
