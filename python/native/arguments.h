// The arguments and results that several operations have.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "call.h"

namespace treadle::python {

inline constexpr Choice activations[] = {{"sigmoid", TREADLE_ACTIVATION_SIGMOID},
                                         {"silu", TREADLE_ACTIVATION_SILU},
                                         {"gelu", TREADLE_ACTIVATION_GELU},
                                         {"gelu_tanh", TREADLE_ACTIVATION_GELU_TANH},
                                         {"gelu_quick", TREADLE_ACTIVATION_GELU_QUICK},
                                         {"relu", TREADLE_ACTIVATION_RELU},
                                         {"swiglu_oai", TREADLE_ACTIVATION_SWIGLU_OAI}};

inline constexpr Choice dtype_names[] = {{"float16", 0}, {"bfloat16", 1}, {"float32", 2}};
inline constexpr treadle_dtype dtypes[] = {float16, bfloat16, float32};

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

template <class Args>
void read_gating(const Call& call, PyObject* activation, PyObject* alpha, PyObject* limit,
                 Args& args) {
  args.activation = call.choice(activation, "activation", activations);
  args.alpha = call.real(alpha, "alpha");
  args.limit = call.real(limit, "limit");
}

// By default in the dtype that both operands have, or else in float32.
inline Result product_output(Call& call, PyObject* out, PyObject* out_dtype, const Shape& shape,
                             treadle_dtype left, treadle_dtype right,
                             const char* option = "out_dtype") {
  if (out_dtype == Py_None) return call.output(out, "out", shape, left == right ? left : float32);
  const int32_t index = call.choice(out_dtype, option, dtype_names);
  const Result result = call.output(out, "out", shape, dtypes[index]);
  if (result.tensor->dtype != dtypes[index]) {
    call.refuse(TREADLE_INVALID_DTYPE, option,
                "is " + std::string(dtype_names[index].name) + ", but out has another dtype");
  }
  return result;
}

}  // namespace treadle::python
