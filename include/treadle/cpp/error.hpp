// A failed status as an exception. Part of treadle.hpp.
#pragma once

#include <stdexcept>
#include <string>

#include "treadle/treadle.h"

namespace treadle {
inline namespace v0 {

class Error : public std::runtime_error {
 public:
  Error(treadle_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  treadle_status status() const { return status_; }

 private:
  treadle_status status_;
};

// Throws this thread's latest error unless `status` is TREADLE_OK.
inline void throw_if_failed(treadle_status status) {
  if (status != TREADLE_OK) throw Error(status, treadle_last_error());
}

}  // namespace v0
}  // namespace treadle
