// Borrows an array's memory through DLPack 1.3.
#pragma once

#include "object.h"

namespace treadle::python {

constexpr treadle_dtype float16{TREADLE_FLOAT, 16, 1};
constexpr treadle_dtype bfloat16{TREADLE_BFLOAT, 16, 1};
constexpr treadle_dtype float32{TREADLE_FLOAT, 32, 1};
constexpr treadle_dtype float8{TREADLE_FLOAT8_E4M3FN, 8, 1};
constexpr treadle_dtype int8{TREADLE_INT, 8, 1};
constexpr treadle_dtype uint8{TREADLE_UINT, 8, 1};

constexpr bool operator==(treadle_dtype left, treadle_dtype right) {
  return left.code == right.code && left.bits == right.bits && left.lanes == right.lanes;
}

struct Array {
  treadle_tensor tensor;
  bool read_only;
  Object owner;  // keeps the memory, the shape and the strides alive
};

// `exported` is what a framework's `read` or `write` returned: see treadle/_frameworks.py.
Array borrow(Object exported);

// Whether instances of `type` can be borrowed through `__dlpack_c_exchange_api__`.
bool has_exchange_table(PyObject* type);

}  // namespace treadle::python
