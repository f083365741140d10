#include "call.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace treadle::python {
namespace {

constexpr uintptr_t workspace_alignment = 256;

constexpr Choice cache_formats[] = {
    {"int8", TREADLE_CACHE_INT8}, {"int4", TREADLE_CACHE_INT4}, {"fp8", TREADLE_CACHE_FP8}};

PyObject* intern(const char* text) { return own(PyUnicode_InternFromString(text)).release(); }

// The methods of treadle._frameworks.Framework, the dtypes that it allocates, and the fields of
// QuantizedKV.
struct Names {
  PyObject* stream = intern("stream");
  PyObject* read = intern("read");
  PyObject* write = intern("write");
  PyObject* written = intern("written");
  PyObject* empty = intern("empty");
  PyObject* seed = intern("seed");
  PyObject* float16 = intern("float16");
  PyObject* bfloat16 = intern("bfloat16");
  PyObject* float32 = intern("float32");
  PyObject* float8 = intern("float8_e4m3fn");
  PyObject* int8 = intern("int8");
  PyObject* uint8 = intern("uint8");
  PyObject* values = intern("values");
  PyObject* scales = intern("scales");
  PyObject* format = intern("format");
  PyObject* rotated = intern("rotated");
};

const Names& names() {
  static const Names names;
  return names;
}

// Any other dtype comes from an input that the library is about to refuse.
PyObject* name_of(treadle_dtype dtype) {
  if (dtype == float16) return names().float16;
  if (dtype == bfloat16) return names().bfloat16;
  if (dtype == float8) return names().float8;
  if (dtype == int8) return names().int8;
  return dtype == uint8 ? names().uint8 : names().float32;
}

// Frameworks live as long as the process.
PyObject* framework_of(PyObject* array) {
  static PyObject* by_type = nullptr;
  if (by_type == nullptr) {
    const Object frameworks = own(PyImport_ImportModule("treadle._frameworks"));
    by_type = own(PyObject_GetAttrString(frameworks.get(), "BY_TYPE")).release();
  }
  return own(PyObject_GetItem(by_type, reinterpret_cast<PyObject*>(Py_TYPE(array)))).get();
}

bool is_quantized(PyObject* cache) {
  static PyObject* type = nullptr;
  if (type == nullptr) {
    const Object quantized = own(PyImport_ImportModule("treadle._quantized"));
    type = own(PyObject_GetAttrString(quantized.get(), "QuantizedKV")).release();
  }
  return PyObject_TypeCheck(cache, reinterpret_cast<PyTypeObject*>(type)) != 0;
}

std::string repr(PyObject* value) {
  const Object text = own(PyObject_ASCII(value));
  return PyUnicode_AsUTF8AndSize(text.get(), nullptr);
}

std::optional<std::string_view> text_of(PyObject* value) {
  if (PyUnicode_Check(value) == 0) return {};
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value, &size);
  if (text == nullptr) throw ErrorSet{};
  return std::string_view(text, size);
}

}  // namespace

// Contexts are never destroyed, since at exit the CUDA runtime may already be gone.
Contexts& contexts() {
  static auto* all = new Contexts;
  return *all;
}

treadle_context* context_of(treadle_device device) {
  treadle_context*& context = contexts()[{device.type, device.index}];
  if (context == nullptr) require_ok(treadle_context_create(device, nullptr, &context));
  return context;
}

Shape::Shape(const treadle_tensor& like)
    : rank_(like.ndim >= 0 && like.ndim <= TREADLE_MAX_RANK ? like.ndim : 0) {
  std::copy_n(like.shape, rank_, sizes_.begin());
}

Shape::Shape(std::initializer_list<int64_t> sizes) : rank_(static_cast<int>(sizes.size())) {
  std::ranges::copy(sizes, sizes_.begin());
}

Call::Call(const char* operation, PyObject* kernel)
    : operation_(operation), planning_(PyTuple_CheckExact(kernel) && PyTuple_Size(kernel) == 1) {
  if (planning_) kernel = PyTuple_GetItem(kernel, 0);
  if (kernel == Py_None) return;
  const auto name = text_of(kernel);
  if (!name) refuse(TREADLE_INVALID_DTYPE, "kernel", "is " + repr(kernel) + ", but must be a name");
  kernel_ = name->data();
}

// ---- Arrays ------------------------------------------------------------------------------------

Call::Slot& Call::new_slot() {
  return slot_count_ < max_arrays ? slots_[slot_count_++] : listed_slots_.emplace_front();
}

Call::Slot& Call::borrow_argument(Slot& slot, PyObject* array, const char* name, PyObject* method) {
  PyObject* framework = nullptr;
  try {
    framework = framework_of(array);
    slot.array = borrow(call_method(framework, method, array));
    if (first_ == nullptr) {
      const Object stream = call_method(framework, names().stream, array);
      must_wait_ = stream.get() == Py_None;
      if (!must_wait_) stream_ = PyLong_AsVoidPtr(stream.get());
      if (PyErr_Occurred() != nullptr) throw ErrorSet{};
    }
  } catch (const ErrorSet&) {
    blame(operation_, name);
  }

  const treadle_device device = slot.array.tensor.device;
  if (first_ == nullptr) {
    first_array_ = array;
    first_ = &slot.array.tensor;
    framework_ = framework;
    context_ = context_of(device);
  } else if (framework != framework_ && device.type != TREADLE_CPU &&
             first_->device.type != TREADLE_CPU) {
    refuse(TREADLE_INVALID_DTYPE, name,
           "is from another framework than the first array, but a GPU call runs on the stream of "
           "one: convert it with from_dlpack");
  }
  return slot;
}

const treadle_tensor* Call::input(PyObject* array, const char* name) {
  return &borrow_argument(new_slot(), array, name, names().read).array.tensor;
}

Cache Call::cache(PyObject* given, const char* name, Access access) {
  const auto array = [&](PyObject* part, const char* part_name) {
    return access == Access::write ? written(part, part_name) : input(part, part_name);
  };
  if (!is_quantized(given)) return {array(given, name), {}};

  // The fields are frozen, so they live as long as `given` does.
  const auto field = [&](PyObject* key) { return own(PyObject_GetAttr(given, key)); };
  const std::string prefix = std::string(name) + ".";
  return {array(field(names().values).get(), (prefix + "values").c_str()),
          {array(field(names().scales).get(), (prefix + "scales").c_str()),
           choice(field(names().format).get(), (prefix + "format").c_str(), cache_formats),
           flag(field(names().rotated).get(), (prefix + "rotated").c_str()) ? 1 : 0}};
}

std::vector<treadle_tensor> Call::inputs(PyObject* arrays, const char* name) {
  const Py_ssize_t count = PyTuple_Size(arrays);
  if (count < 0) throw ErrorSet{};
  std::vector<treadle_tensor> tensors;
  for (Py_ssize_t at = 0; at < count; ++at) {
    const std::string item = std::string(name) + "[" + std::to_string(at) + "]";
    Slot& slot = listed_slots_.emplace_front();
    borrow_argument(slot, PyTuple_GetItem(arrays, at), item.c_str(), names().read);
    tensors.push_back(slot.array.tensor);
  }
  return tensors;
}

const treadle_tensor* Call::written(PyObject* array, const char* name) {
  Slot& slot = borrow_argument(new_slot(), array, name, names().write);
  if (slot.array.read_only) refuse(TREADLE_INVALID_VALUE, name, "is read-only");
  slot.written = array;
  return &slot.array.tensor;
}

Result Call::output(PyObject* given, const char* name, const Shape& shape, treadle_dtype dtype) {
  if (given != Py_None) return {written(given, name), given};
  if (!planning_) {
    const Slot& slot = allocate(shape, dtype);
    return {&slot.array.tensor, slot.allocated.get()};
  }
  treadle_tensor& tensor = new_slot().array.tensor;
  const Shape& kept = *planned_shapes_.emplace_back(std::make_unique<Shape>(shape));
  tensor = {.device = first_->device, .ndim = kept.rank(), .dtype = dtype, .shape = kept.data()};
  return {&tensor, nullptr};
}

Call::Slot& Call::allocate(const Shape& shape, treadle_dtype dtype) {
  const Object sizes = own(PyTuple_New(shape.rank()));
  const Object strides = own(PyTuple_New(shape.rank()));
  uint64_t stride = 1;  // wraps only for a shape that no framework can allocate
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    const int64_t size = shape.data()[axis];
    PyTuple_SetItem(sizes.get(), axis, own(PyLong_FromLongLong(size)).release());
    PyTuple_SetItem(strides.get(), axis, own(PyLong_FromUnsignedLongLong(stride)).release());
    stride *= std::max<int64_t>(size, 1);
  }

  const Object made = call_method(framework_, names().empty, first_array_, sizes.get(),
                                  strides.get(), name_of(dtype));
  Slot& slot = new_slot();
  slot.allocated = share(PyTuple_GetItem(made.get(), 0));
  slot.array = borrow(share(PyTuple_GetItem(made.get(), 1)));
  return slot;
}

// The framework may reuse the memory once the call returns, but only for work that follows it.
void Call::add_workspace(treadle_launch& launch, size_t bytes) {
  const auto padded = static_cast<int64_t>(bytes + workspace_alignment - 1);
  const treadle_tensor& memory = allocate({padded}, uint8).array.tensor;
  std::byte* start = static_cast<std::byte*>(memory.data) + memory.byte_offset;
  launch.workspace = start + (-reinterpret_cast<uintptr_t>(start) % workspace_alignment);
  launch.workspace_bytes = bytes;
}

// Makes what the call wrote visible to the frameworks.
void Call::publish() const {
  const auto announce = [](const Slot& slot) {
    if (slot.written != nullptr) {
      call_method(framework_of(slot.written), names().written, slot.written);
    }
  };
  std::ranges::for_each(std::span(slots_).first(slot_count_), announce);
  std::ranges::for_each(listed_slots_, announce);
  if (must_wait_) require_ok(without_gil([&] { return treadle_check(context_, stream_); }));
}

Object Call::tuple_of(std::span<const Result> results) {
  Object tuple = own(PyTuple_New(std::ssize(results)));
  for (Py_ssize_t at = 0; const Result& result : results) {
    PyTuple_SetItem(tuple.get(), at++, share(result.array).release());
  }
  return tuple;
}

// (kernel or None, workspace bytes, [(kernel, refusal or None), ...])
Object Call::describe(treadle_status status, const treadle_plan& plan) {
  if (status != TREADLE_UNSUPPORTED || plan.verdict_count == 0) require_ok(status);
  const Object verdicts = own(PyList_New(0));
  for (const auto& verdict : std::span(plan.verdicts, std::min(plan.verdict_count, max_kernels))) {
    const Object row = own(Py_BuildValue("ss", verdict.kernel, verdict.refusal));
    if (PyList_Append(verdicts.get(), row.get()) != 0) throw ErrorSet{};
  }
  const auto bytes = static_cast<Py_ssize_t>(plan.workspace_bytes);
  return own(Py_BuildValue("snO", plan.kernel, bytes, verdicts.get()));
}

// ---- Options -----------------------------------------------------------------------------------

Object Call::new_seed() const {
  return planning_ ? own(PyLong_FromLong(0)) : call_method(framework_, names().seed, first_array_);
}

void Call::refuse(treadle_status status, const char* name, const std::string& why) const {
  fail(status, std::string(operation_) + ": " + name + " " + why);
}

double Call::real(PyObject* value, const char* name) const {
  // A tensor with one element converts to a number, which would cut off its gradient.
  const bool is_plain = PyFloat_Check(value) != 0 || PyLong_Check(value) != 0;
  if (!is_plain && PyObject_HasAttrString(value, "requires_grad") != 0) {
    try {
      call_method(framework_of(value), names().read, value);
    } catch (const ErrorSet&) {
      blame(operation_, name);
    }
  }
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) blame(operation_, name);
  if (std::isnan(number)) refuse(TREADLE_INVALID_VALUE, name, "is NaN, but must be a number");
  return number;
}

int64_t Call::integer(PyObject* value, const char* name) const {
  const int64_t number = PyLong_AsLongLong(value);
  if (number == -1 && PyErr_Occurred() != nullptr) blame(operation_, name);
  return number;
}

bool Call::flag(PyObject* value, const char* name) const {
  const int truth = PyObject_IsTrue(value);
  if (truth < 0) blame(operation_, name);
  return truth != 0;
}

int32_t Call::choice(PyObject* value, const char* name, std::span<const Choice> choices) const {
  const auto found = std::ranges::find(choices, text_of(value).value_or(""), &Choice::name);
  if (found != choices.end()) return found->value;
  std::string why = "is " + repr(value) + ", but must be one of";
  for (const Choice& choice : choices) why.append(" '").append(choice.name).append("',");
  why.pop_back();
  refuse(TREADLE_INVALID_VALUE, name, why);
}

}  // namespace treadle::python
