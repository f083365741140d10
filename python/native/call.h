// One call from Python: its arrays, its options, its results and its launch.
#pragma once

#include <array>
#include <cstdint>
#include <forward_list>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "array.h"

namespace treadle::python {

// The process has one context for each device (type, index) that it has used. The GIL guards them.
using Contexts = std::map<std::pair<int32_t, int32_t>, treadle_context*>;
Contexts& contexts();
treadle_context* context_of(treadle_device device);

// A result's shape. It is worked out before the library has checked the inputs, so nothing here
// fails: from bad inputs comes some shape, and then the library's own message.
class Shape {
 public:
  explicit Shape(const treadle_tensor& like);
  Shape(std::initializer_list<int64_t> sizes);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const int64_t* data() const { return sizes_.data(); }

  // Axes count back from -1. One that is missing has size 1, and ignores `set`.
  int64_t operator[](int64_t axis) const { return has(axis) ? sizes_[rank_ + axis] : 1; }
  void set(int64_t axis, int64_t size) {
    if (has(axis)) sizes_[rank_ + axis] = size;
  }

 private:
  [[nodiscard]] bool has(int64_t axis) const { return axis < 0 && axis >= -rank_; }

  std::array<int64_t, TREADLE_MAX_RANK> sizes_{};
  int rank_;
};

struct Choice {
  std::string_view name;
  int32_t value;
};

struct Result {
  const treadle_tensor* tensor;
  PyObject* array;
};

// Keys or values, from an array or a treadle.QuantizedKV.
struct Cache {
  const treadle_tensor* values;
  treadle_quantization quantization;

  [[nodiscard]] int64_t head_dim() const {
    return Shape(*values)[-1] * (quantization.format == TREADLE_CACHE_INT4 ? 2 : 1);
  }
};

enum class Access : uint8_t { read, write };

class Call {
 public:
  // `kernel` is None or a name. Inside a tuple, it asks for the plan instead of the results.
  Call(const char* operation, PyObject* kernel);

  // The first input decides the framework, the device and the stream.
  const treadle_tensor* input(PyObject* array, const char* name);
  const treadle_tensor* optional_input(PyObject* array, const char* name) {
    return array == Py_None ? nullptr : input(array, name);
  }

  Cache cache(PyObject* given, const char* name, Access access = Access::read);

  // Of a tuple of arrays.
  std::vector<treadle_tensor> inputs(PyObject* arrays, const char* name);

  // An array of the caller's that the call writes.
  const treadle_tensor* written(PyObject* array, const char* name);

  // Borrows `given`, or allocates a dense array if it is None.
  Result output(PyObject* given, const char* name, const Shape& shape, treadle_dtype dtype);

  // An int or an array, drawn by the first input's framework. A plan draws none, and gets 0.
  [[nodiscard]] Object new_seed() const;

  double real(PyObject* value, const char* name) const;
  int64_t integer(PyObject* value, const char* name) const;
  bool flag(PyObject* value, const char* name) const;
  int32_t choice(PyObject* value, const char* name, std::span<const Choice> choices) const;
  [[noreturn]] void refuse(treadle_status status, const char* name, const std::string& why) const;

  // Runs the operation and returns its result, or a tuple of several; or plans it.
  template <auto plan_function, auto run_function, class Args>
  Object finish(Args& args, Result first, std::optional<Result> second = {}) {
    const std::array results{first, second.value_or(first)};
    return finish<plan_function, run_function>(args, std::span(results).first(second ? 2 : 1));
  }

  template <auto plan_function, auto run_function, class Args>
  Object finish(Args& args, std::span<const Result> results) {
    args.kernel = kernel_;
    if (planning_) {
      std::vector<treadle_verdict> verdicts(max_kernels);
      treadle_plan plan{.struct_size = sizeof plan,
                        .verdicts = verdicts.data(),
                        .verdict_capacity = verdicts.size()};
      return describe(plan_function(context_, &args, &plan), plan);
    }

    // A plan that finds no need for workspace and a run refused for lack of it both cost time, so
    // expect of each call what was true of the one before.
    static bool wanted_workspace = false;
    treadle_launch launch{.struct_size = sizeof launch, .stream = stream_};
    const auto run = [&] { return run_function(context_, &args, &launch); };
    treadle_status status = wanted_workspace && first_->device.type != TREADLE_CPU
                                ? TREADLE_WORKSPACE_TOO_SMALL
                                : without_gil(run);
    if (status == TREADLE_WORKSPACE_TOO_SMALL) {
      treadle_plan plan{.struct_size = sizeof plan};
      require_ok(plan_function(context_, &args, &plan));
      wanted_workspace = plan.workspace_bytes > 0;
      if (wanted_workspace) add_workspace(launch, plan.workspace_bytes);
      status = without_gil(run);
    }
    require_ok(status);
    publish();
    return results.size() == 1 ? share(results[0].array) : tuple_of(results);
  }

 private:
  static constexpr size_t max_kernels = 256;
  static constexpr size_t max_arrays = 28;

  struct Slot {
    Array array;
    Object allocated;   // the array, if this call made it
    PyObject* written;  // the array, if it is the caller's and this call writes it
  };

  Slot& new_slot();
  Slot& borrow_argument(Slot& slot, PyObject* array, const char* name, PyObject* method);
  Slot& allocate(const Shape& shape, treadle_dtype dtype);
  void add_workspace(treadle_launch& launch, size_t bytes);
  void publish() const;
  static Object tuple_of(std::span<const Result> results);
  static Object describe(treadle_status status, const treadle_plan& plan);

  const char* operation_;
  const char* kernel_ = nullptr;
  bool planning_;

  // Of the first input.
  PyObject* first_array_ = nullptr;
  const treadle_tensor* first_ = nullptr;
  PyObject* framework_ = nullptr;
  treadle_context* context_ = nullptr;
  void* stream_ = nullptr;
  bool must_wait_ = false;

  std::array<Slot, max_arrays> slots_{};
  size_t slot_count_ = 0;
  std::forward_list<Slot> listed_slots_;  // of `inputs`, and those beyond `max_arrays`
  std::vector<std::unique_ptr<Shape>> planned_shapes_;
};

}  // namespace treadle::python
