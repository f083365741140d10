// The bindings of the operations that take one row at a time.
#include "arguments.h"
#include "operations.h"

namespace treadle::python {
namespace {

constexpr Choice gates[] = {
    {"first", TREADLE_GATE_FIRST}, {"second", TREADLE_GATE_SECOND}, {"even", TREADLE_GATE_EVEN}};

// ---- Gated activations -------------------------------------------------------------------------

// The forward and the backward pass open with the same arguments.
treadle_glu_args read_glu(Call& call, PyObject* const* arguments) {
  const auto [x, dim, activation, gate, alpha, limit] = unpack<6>(arguments);
  auto args = defaults(treadle_glu_args_init);
  args.x = call.input(x, "x");
  args.dim = call.integer(dim, "dim");
  read_gating(call, activation, alpha, limit, args);
  args.gate = call.choice(gate, "gate", gates);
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
  read_gating(call, activation, alpha, limit, args);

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
  read_gating(call, activation, alpha, limit, forward);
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

// ---- Rotary embedding, and caches --------------------------------------------------------------

treadle_rope_args read_angles(Call& call, PyObject* cos, PyObject* sin, PyObject* positions,
                              PyObject* interleaved) {
  auto args = defaults(treadle_rope_args_init);
  args.cos = call.input(cos, "cos");
  args.sin = call.input(sin, "sin");
  args.positions = call.optional_input(positions, "positions");
  args.interleaved = call.flag(interleaved, "interleaved") ? 1 : 0;
  return args;
}

Object rope(PyObject* const* arguments) {
  const auto [x, cos, sin, positions, interleaved, out, kernel] = unpack<7>(arguments);
  Call call("rope", kernel);
  const treadle_tensor* const input = call.input(x, "x");
  auto args = read_angles(call, cos, sin, positions, interleaved);
  args.x = input;

  const Result result = call.output(out, "out", Shape(*args.x), args.x->dtype);
  args.out = result.tensor;
  return call.finish<treadle_rope_plan, treadle_rope>(args, result);
}

Object rope_backward(PyObject* const* arguments) {
  const auto [d_out, cos, sin, positions, interleaved, out, kernel] = unpack<7>(arguments);
  Call call("rope_backward", kernel);
  auto args = defaults(treadle_rope_backward_args_init);
  args.d_out = call.input(d_out, "d_out");
  const auto forward = read_angles(call, cos, sin, positions, interleaved);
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

}  // namespace

PyMethodDef* rowwise_operations() {
  static PyMethodDef table[] = {method<glu, 8>("glu"),
                                method<glu_backward, 9>("glu_backward"),
                                method<gated, 7>("gated"),
                                method<gated_backward, 9>("gated_backward"),
                                method<rms_norm, 7>("rms_norm"),
                                method<rms_norm_backward, 10>("rms_norm_backward"),
                                method<rope, 7>("rope"),
                                method<rope_backward, 7>("rope_backward"),
                                method<cache_append, 11>("cache_append"),
                                {}};
  return table;
}

}  // namespace treadle::python
