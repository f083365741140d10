#include "core/error.h"

#include <array>
#include <cstdio>
#include <new>

namespace treadle {
namespace {

// A fixed buffer, so that running out of memory can be reported.
thread_local std::array<char, 2048> last_message{};

treadle_status report(treadle_status status, const char* operation, const char* cause) noexcept {
  std::snprintf(last_message.data(), last_message.size(), "%s: %s", operation, cause);
  return status;
}

}  // namespace

void append(std::string& message, std::string_view text) { message += text; }

void append(std::string& message, double number) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g", number);
  message += text.data();
}

void append(std::string& message, std::span<const int64_t> sizes) {
  message += '[';
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (axis > 0) message += ", ";
    append(message, sizes[axis]);
  }
  message += ']';
}

void append(std::string& message, treadle_device device) {
  if (device.type == TREADLE_CPU) {
    message += "cpu";
  } else if (device.type == TREADLE_CUDA) {
    message += "cuda:" + std::to_string(device.index);
  } else {
    message += "a device of type " + std::to_string(device.type);
  }
}

treadle_status report_current_exception(const char* operation) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(error.status(), operation, error.what());
  } catch (const std::bad_alloc&) {
    return report(TREADLE_OUT_OF_MEMORY, operation, "out of host memory");
  } catch (const std::exception& error) {
    return report(TREADLE_INTERNAL_ERROR, operation, error.what());
  } catch (...) {
    return report(TREADLE_INTERNAL_ERROR, operation, "unknown exception");
  }
}

const char* last_error() noexcept { return last_message.data(); }

}  // namespace treadle
