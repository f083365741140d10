// Keeps memory busy while a large block is worked on in the cache.
#pragma once

#include <cstdint>

#include "cpu/scratch.h"
#include "cpu/vector.h"

namespace treadle::hadamard::TREADLE_ISA {

// Fetches the lines of the next run's inputs and results, evenly over all the passes of this one.
class Lookahead {
 public:
  // `work` is how many elements those passes will visit, all together. With none it does nothing.
  Lookahead(const void* next_out, const void* next_x, int64_t bytes, int64_t work)
      : out_(static_cast<const char*>(next_out)),
        x_(static_cast<const char*>(next_x)),
        pace_(work > 0 ? (bytes << fraction_bits) / work : 0) {}

  // Called for each `elements` of that work.
  TREADLE_INLINE void advance(int64_t elements) {
    due_ += elements * pace_;
    for (; fetched_ < due_ >> fraction_bits; fetched_ += cpu::cache_line_bytes) {
      __builtin_prefetch(out_ + fetched_, 0, second_level);
      __builtin_prefetch(x_ + fetched_, 0, second_level);
    }
  }

 private:
  static constexpr int fraction_bits = 8;  // of `pace_` and `due_`
  static constexpr int second_level = 2;   // of the cache, since the buffers fill the first

  const char* out_;
  const char* x_;
  int64_t pace_;  // bytes for each element of work
  int64_t due_ = 0;
  int64_t fetched_ = 0;
};

}  // namespace treadle::hadamard::TREADLE_ISA
