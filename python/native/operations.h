#pragma once

#include "object.h"

namespace treadle::python {

// One function for each operation, ended by an empty row. treadle/_native.pyi has the signatures.
PyMethodDef* operations();

}  // namespace treadle::python
