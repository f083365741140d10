// Inside the library a failure is an exception. The C ABI turns it into a status and a message.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "treadle/treadle.h"

namespace treadle {

class Error : public std::runtime_error {
 public:
  Error(treadle_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  treadle_status status() const { return status_; }

 private:
  treadle_status status_;
};

// How each kind of value is written in a message. Other types add an overload beside themselves.
void append(std::string& message, std::string_view text);
void append(std::string& message, double number);
void append(std::string& message, std::span<const int64_t> sizes);  // "[2, 3]"
void append(std::string& message, treadle_device device);           // "cpu", "cuda:0"

template <class Int, std::enable_if_t<std::is_integral_v<Int>, bool> = true>
void append(std::string& message, Int number) {
  message += std::to_string(number);
}

// Throws the parts joined into one message, which the entry point opens with the operation's name:
// fail(TREADLE_INVALID_VALUE, "k has ", 6, " heads, which does not divide q's ", 32).
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(treadle_status status, const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  throw Error(status, message);
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(TREADLE_INVALID_VALUE, parts...);
}

// Inside a catch block: stores the exception's message for treadle_last_error.
treadle_status report_current_exception(const char* operation) noexcept;

const char* last_error() noexcept;

// The body of every C entry point.
template <class Body>
treadle_status guarded(const char* operation, const Body& body) noexcept {
  try {
    body();
    return TREADLE_OK;
  } catch (...) {
    return report_current_exception(operation);
  }
}

}  // namespace treadle
