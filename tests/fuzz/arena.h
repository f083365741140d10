// All the memory that a call is given, with guards around each block. Any write that was not
// allowed shows afterwards, and AddressSanitizer also stops at a read of a guard.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace treadle::fuzz {

// Only one may exist at a time.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Zeros, which start `skew` bytes past a multiple of 256.
  std::span<std::byte> allocate(size_t bytes, size_t skew = 0);
  bool is_half_full() const;

  // Notes what everything holds, or one part, so that `has_changed` is false of it.
  void remember();
  void remember(std::span<const std::byte> part);
  bool has_changed() const;

 private:
  size_t used_ = 0;
  std::vector<std::span<std::byte>> blocks_;
};

}  // namespace treadle::fuzz
