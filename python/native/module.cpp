// The module treadle._native, and its functions that belong to no one operation.
#include "call.h"
#include "operations.h"

namespace treadle::python {
namespace {

Object version(PyObject* const* /*arguments*/) {
  return own(PyUnicode_FromString(treadle_version()));
}

Object gpu_count(PyObject* const* /*arguments*/) {
  return own(PyLong_FromLong(treadle_device_count(TREADLE_CUDA)));
}

// A device is the pair (type, index).
treadle_context* context_named(PyObject* pair) {
  treadle_device device{};
  if (PyArg_ParseTuple(pair, "ii", &device.type, &device.index) == 0) throw ErrorSet{};
  return context_of(device);
}

Object device_info(PyObject* const* arguments) {
  treadle_device_info info{.struct_size = sizeof info};
  require_ok(treadle_context_info(context_named(arguments[0]), &info));
  const auto processors = static_cast<Py_ssize_t>(info.processor_count);
  return own(Py_BuildValue("ssn", info.name, info.features, processors));
}

Object kernel_name(PyObject* const* arguments) {
  treadle_context* context = arguments[0] != Py_None ? context_named(arguments[0]) : nullptr;
  const char* operation = PyUnicode_AsUTF8AndSize(arguments[1], nullptr);
  if (operation == nullptr) throw ErrorSet{};
  const size_t index = PyLong_AsSize_t(arguments[2]);
  if (PyErr_Occurred() != nullptr) throw ErrorSet{};
  const char* name = nullptr;
  require_ok(treadle_kernel_name(context, operation, index, &name));
  return own(Py_BuildValue("s", name));
}

Object used_gpus(PyObject* const* /*arguments*/) {
  Object indices = own(PyList_New(0));
  for (const auto& [device, context] : contexts()) {
    if (device.first != TREADLE_CUDA || context == nullptr) continue;
    const Object index = own(PyLong_FromLong(device.second));
    if (PyList_Append(indices.get(), index.get()) != 0) throw ErrorSet{};
  }
  return indices;
}

Object check(PyObject* const* arguments) {
  treadle_context* context = context_named(arguments[0]);
  void* stream = PyLong_AsVoidPtr(arguments[1]);
  if (PyErr_Occurred() != nullptr) throw ErrorSet{};
  require_ok(without_gil([&] { return treadle_check(context, stream); }));
  return share(Py_None);
}

Object can_exchange(PyObject* const* arguments) {
  return share(has_exchange_table(arguments[0]) ? Py_True : Py_False);
}

}  // namespace
}  // namespace treadle::python

PyMODINIT_FUNC PyInit__native() {  // NOLINT(*-reserved-identifier): Python's rule
  using namespace treadle::python;
  static PyMethodDef methods[] = {
      method<version, 0>("version"),           method<gpu_count, 0>("gpu_count"),
      method<device_info, 1>("device_info"),   method<kernel_name, 3>("kernel_name"),
      method<used_gpus, 0>("used_gpus"),       method<check, 2>("check"),
      method<can_exchange, 1>("can_exchange"), {}};
  static PyModuleDef definition{.m_base = PyModuleDef_HEAD_INIT,
                                .m_name = "treadle._native",
                                .m_size = -1,
                                .m_methods = methods};
  Object module(PyModule_Create(&definition));
  if (!module) return nullptr;
  for (PyMethodDef* table : {attention_operations(), product_operations(), hadamard_operations(),
                             rowwise_operations()}) {
    if (PyModule_AddFunctions(module.get(), table) != 0) return nullptr;
  }
  return module.release();
}
