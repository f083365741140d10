// Where a call runs: its device, stream and workspace. Part of treadle.hpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "treadle/cpp/error.hpp"
#include "treadle/cpp/tensor.hpp"
#include "treadle/treadle.h"

namespace treadle {
inline namespace v0 {

// Thread-safe and movable. Work launched through it must finish before it is destroyed.
class Context {
 public:
  // With 0 `threads`, CPU calls follow the host program's OpenMP setting.
  explicit Context(treadle_device device = cpu, int64_t threads = 0) {
    treadle_context_options options;
    treadle_context_options_init(&options, sizeof options);
    options.threads = threads;
    treadle_context* created = nullptr;
    throw_if_failed(treadle_context_create(device, &options, &created));
    handle_.reset(created);
  }

  treadle_context* get() const { return handle_.get(); }

  treadle_device_info info() const {
    treadle_device_info info{};
    info.struct_size = sizeof info;
    throw_if_failed(treadle_context_info(get(), &info));
    return info;
  }

  // The kernels of "attention", "linear" and so on that this device can run, best first.
  std::vector<const char*> kernels(const char* operation) const {
    std::vector<const char*> names;
    for (const char* name = nullptr;; names.push_back(name)) {
      throw_if_failed(treadle_kernel_name(get(), operation, names.size(), &name));
      if (name == nullptr) return names;
    }
  }

  // Waits for the stream, and throws if a GPU kernel met a bad index.
  void check(void* stream = nullptr) const { throw_if_failed(treadle_check(get(), stream)); }

 private:
  struct Destroy {
    void operator()(treadle_context* context) const { treadle_context_destroy(context); }
  };
  std::unique_ptr<treadle_context, Destroy> handle_;
};

// As treadle_launch. The default is the default stream and no workspace.
struct Launch {
  void* stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

}  // namespace v0
}  // namespace treadle
