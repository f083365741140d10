#include "arena.h"

#include <cstring>
#include <stdexcept>

#ifdef TREADLE_SANITIZE
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#endif

namespace treadle::fuzz {
namespace {

constexpr size_t capacity = size_t{16} << 20;
constexpr size_t alignment = 256;
constexpr size_t guard_bytes = 512;
constexpr int guard_value = 0xa5;

alignas(alignment) std::byte memory[capacity];
std::byte remembered[capacity];

// Lifts the guards while it lives.
class Unguarded {
 public:
  Unguarded(size_t used, const std::vector<std::span<std::byte>>& blocks)
      : used_(used), blocks_(blocks) {
    ASAN_UNPOISON_MEMORY_REGION(memory, used_);
  }
  ~Unguarded() {
    ASAN_POISON_MEMORY_REGION(memory, used_);
    for (const std::span block : blocks_) ASAN_UNPOISON_MEMORY_REGION(block.data(), block.size());
  }

 private:
  size_t used_;
  const std::vector<std::span<std::byte>>& blocks_;
};

}  // namespace

Arena::~Arena() { ASAN_UNPOISON_MEMORY_REGION(memory, used_); }

std::span<std::byte> Arena::allocate(size_t bytes, size_t skew) {
  const size_t start = used_ + guard_bytes + skew;
  const size_t end = (start + bytes + guard_bytes) / alignment * alignment;
  if (end > capacity) throw std::length_error("the arena is full");
  std::memset(memory + used_, guard_value, end - used_);
  std::memset(memory + start, 0, bytes);
  used_ = end;
  return blocks_.emplace_back(memory + start, bytes);
}

bool Arena::is_half_full() const { return used_ > capacity / 2; }

void Arena::remember() {
  const Unguarded unguarded(used_, blocks_);
  std::memcpy(remembered, memory, used_);
}

void Arena::remember(std::span<const std::byte> part) {
  std::memcpy(remembered + (part.data() - memory), part.data(), part.size());
}

bool Arena::has_changed() const {
  const Unguarded unguarded(used_, blocks_);
  return std::memcmp(remembered, memory, used_) != 0;
}

}  // namespace treadle::fuzz
