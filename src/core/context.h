// What a call gets from its caller besides the problem.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "core/device.h"

// The C ABI's opaque context. The CPU needs nothing more; the CUDA back end derives from it.
struct treadle_context {
 public:
  explicit treadle_context(treadle::Device device)
      : device_(std::move(device)), features_(device_.features()) {}
  treadle_context(const treadle_context&) = delete;
  treadle_context& operator=(const treadle_context&) = delete;
  virtual ~treadle_context() = default;

  const treadle::Device& device() const { return device_; }
  const std::string& features() const { return features_; }

  // Makes this device the thread's current one, and returns what `leave` needs to undo that.
  virtual int enter() const { return 0; }
  virtual void leave(int /*previous*/) const noexcept {}

  // Waits for the stream, and throws what a kernel flagged.
  virtual void check(void* /*stream*/) {}

 private:
  treadle::Device device_;
  std::string features_;
};

namespace treadle {

class DeviceScope {
 public:
  explicit DeviceScope(const treadle_context& context)
      : context_(context), previous_(context.enter()) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { context_.leave(previous_); }

 private:
  const treadle_context& context_;
  int previous_;
};

inline constexpr size_t workspace_alignment = 256;

struct Launch {
  const treadle_context& context;
  void* stream;
  void* workspace;
  size_t workspace_bytes;  // at least what the kernel asked for

  const Device& device() const { return context.device(); }
};

}  // namespace treadle
