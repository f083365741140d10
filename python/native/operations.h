// A function for each operation fills its argument struct, which the library then checks.
// treadle/_native.pyi has their signatures.
#pragma once

#include "object.h"

namespace treadle::python {

// Each table ends with an empty row.
PyMethodDef* attention_operations();
PyMethodDef* product_operations();
PyMethodDef* hadamard_operations();
PyMethodDef* rowwise_operations();

}  // namespace treadle::python
