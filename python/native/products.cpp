// The bindings of the products, and of their quantized weights.
#include <algorithm>

#include "arguments.h"
#include "operations.h"

namespace treadle::python {
namespace {

constexpr Choice precisions[] = {{"exact", TREADLE_PRECISION_EXACT},
                                 {"tf32", TREADLE_PRECISION_TF32},
                                 {"narrow", TREADLE_PRECISION_NARROW}};

// ---- Dense operands ----------------------------------------------------------------------------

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
  read_gating(call, activation, alpha, limit, args);
  args.precision = call.choice(precision, "precision", precisions);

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
  read_gating(call, activation, alpha, limit, args);
  args.precision = call.choice(precision, "precision", precisions);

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

}  // namespace

PyMethodDef* product_operations() {
  static PyMethodDef table[] = {method<matmul, 10>("matmul"),
                                method<linear, 7>("linear"),
                                method<gated_linear, 10>("gated_linear"),
                                method<quantized_linear, 13>("quantized_linear"),
                                method<quantized_gated_linear, 22>("quantized_gated_linear"),
                                method<dequantize, 11>("dequantize"),
                                {}};
  return table;
}

}  // namespace treadle::python
