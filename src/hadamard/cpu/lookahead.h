// Keeps memory busy while a large block is worked on in the cache.
#pragma once

#include <cstdint>

#include "cpu/scratch.h"
#include "cpu/vector.h"

namespace treadle::hadamard::inline TREADLE_ISA {

// Fetches the lines that the next passes over memory will touch, a few at a time: those of this
// run's results and of the next run's inputs.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const void* out, const void* next_x, int64_t bytes)
      : out_(static_cast<const char*>(out)), x_(static_cast<const char*>(next_x)), bytes_(bytes) {}

  // Called for each `elements` that a pass has worked on.
  template <int elements>
  TREADLE_INLINE void advance() {
    constexpr int64_t step = elements;
    if (done_ >= bytes_) return;
    for (int64_t at = 0; at < step; at += cpu::cache_line_bytes) {
      __builtin_prefetch(out_ + done_ + at, 0, 2);
      __builtin_prefetch(x_ + done_ + at, 0, 2);
    }
    done_ += step;
  }

 private:
  const char* out_ = nullptr;
  const char* x_ = nullptr;
  int64_t bytes_ = 0;
  int64_t done_ = 0;
};

}  // namespace treadle::hadamard::inline TREADLE_ISA
