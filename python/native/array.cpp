#include "array.h"

#include <cstdint>
#include <utility>

namespace treadle::python {
namespace {

// What is needed of the DLPack specification. treadle_tensor has DLTensor's layout.
constexpr uint32_t major_version = 1;
constexpr uint64_t read_only_flag = 1;
constexpr int32_t pinned_memory = 3;
constexpr int32_t managed_memory = 13;

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct VersionedTensor {
  Version version;
  void* manager;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  treadle_tensor tensor;
};

struct ExchangeTable {
  Version version;
  const ExchangeTable* older;
  void (*owning_conversions[3])();
  int (*borrow)(void* object, treadle_tensor* tensor);  // may be null
};

const ExchangeTable* find_exchange_table(PyObject* type) {
  const Object capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
  const auto* table = static_cast<const ExchangeTable*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  while (table != nullptr && table->version.major != major_version) table = table->older;
  return table != nullptr && table->borrow != nullptr ? table : nullptr;
}

// A table lives as long as the process, and subclasses inherit it.
treadle_tensor read_through_table(PyObject* array) {
  static PyTypeObject* known_type = nullptr;
  static const ExchangeTable* table = nullptr;
  if (known_type == nullptr || PyObject_TypeCheck(array, known_type) == 0) {
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(array));
    const ExchangeTable* found = find_exchange_table(type);
    if (found == nullptr) fail(TREADLE_INVALID_DTYPE, "exports no DLPack capsule");
    table = found;
    Py_XDECREF(reinterpret_cast<PyObject*>(std::exchange(known_type, Py_TYPE(array))));
    Py_INCREF(type);
  }
  treadle_tensor tensor{};
  if (table->borrow(array, &tensor) != 0) throw ErrorSet{};
  return tensor;
}

// The capsule keeps its name, and with it the duty to call the tensor's deleter.
void read_capsule(PyObject* capsule, Array& array) {
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    array.tensor = *static_cast<const treadle_tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    return;
  }
  const auto* managed =
      static_cast<const VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed == nullptr) throw ErrorSet{};
  if (managed->version.major != major_version) {
    fail(TREADLE_UNSUPPORTED,
         "comes as DLPack " + std::to_string(managed->version.major) + ", but must be DLPack 1");
  }
  array.tensor = managed->tensor;
  array.read_only = (managed->flags & read_only_flag) != 0;
}

}  // namespace

Array borrow(Object exported) {
  PyObject* source = exported.get();
  Array array{.owner = std::move(exported)};
  if (PyCapsule_CheckExact(source)) {
    read_capsule(source, array);
  } else if (PyTuple_CheckExact(source)) {
    read_capsule(PyTuple_GetItem(source, 0), array);
    array.tensor.dtype = array.tensor.dtype == uint8 ? float8 : bfloat16;
  } else {
    array.tensor = read_through_table(source);
  }

  treadle_device& device = array.tensor.device;
  if (device.type == pinned_memory) device = {TREADLE_CPU, 0};
  if (device.type == managed_memory) device.type = TREADLE_CUDA;
  return array;
}

bool has_exchange_table(PyObject* type) { return find_exchange_table(type) != nullptr; }

}  // namespace treadle::python
