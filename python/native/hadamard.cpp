// The bindings of the Hadamard transforms.
#include <algorithm>

#include "arguments.h"
#include "operations.h"

namespace treadle::python {
namespace {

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

}  // namespace

PyMethodDef* hadamard_operations() {
  static PyMethodDef table[] = {method<hadamard, 9>("hadamard"),
                                method<hadamard_pair, 13>("hadamard_pair"),
                                method<hadamard_quantize, 7>("hadamard_quantize"),
                                {}};
  return table;
}

}  // namespace treadle::python
