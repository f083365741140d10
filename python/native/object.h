// Python objects that release themselves, and Python errors as C++ exceptions.
#pragma once

#include <Python.h>

#include <memory>
#include <string>

#include "treadle/treadle.h"

namespace treadle::python {

// Thrown once Python's error indicator is set.
struct ErrorSet {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};

using Object = std::unique_ptr<PyObject, Release>;

// Takes the new reference that a Python function returned, or throws if it failed.
inline Object own(PyObject* result) {
  if (result == nullptr) throw ErrorSet{};
  return Object(result);
}

inline Object share(PyObject* object) { return Object(Py_NewRef(object)); }

template <class... Arguments>
Object call_method(PyObject* object, PyObject* name, Arguments... arguments) {
  return own(PyObject_CallMethodObjArgs(object, name, arguments..., nullptr));
}

// Raises the class that treadle._errors gives to `status`.
[[noreturn]] inline void fail(treadle_status status, const std::string& message) {
  const Object errors = own(PyImport_ImportModule("treadle._errors"));
  own(PyObject_CallMethod(errors.get(), "fail", "iy", status, message.c_str()));
  throw ErrorSet{};
}

inline void require_ok(treadle_status status) {
  if (status != TREADLE_OK) fail(status, treadle_last_error());
}

// Replaces the pending exception with one that names the operation and the argument at fault.
[[noreturn]] inline void blame(const char* operation, const char* argument) {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  [[maybe_unused]] const Object owned[] = {Object(type), Object(value), Object(traceback)};
  const Object errors = own(PyImport_ImportModule("treadle._errors"));
  own(PyObject_CallMethod(errors.get(), "blame", "Oss", value, operation, argument));
  throw ErrorSet{};
}

// Lets other Python threads run while `function` does.
template <class Function>
treadle_status without_gil(const Function& function) {
  PyThreadState* thread = PyEval_SaveThread();
  const treadle_status status = function();
  PyEval_RestoreThread(thread);
  return status;
}

// Adapts a function of its positional arguments to Python's METH_FASTCALL convention.
template <Object (*function)(PyObject* const*), Py_ssize_t arity>
PyObject* entry_point(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) noexcept {
  if (count != arity) return PyErr_Format(PyExc_TypeError, "needs %zd arguments", arity);
  try {
    return function(arguments).release();
  } catch (const ErrorSet&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

template <Object (*function)(PyObject* const*), Py_ssize_t arity>
PyMethodDef method(const char* name) noexcept {
  const auto untyped = reinterpret_cast<void (*)()>(entry_point<function, arity>);
  return {name, reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL, nullptr};
}

}  // namespace treadle::python
