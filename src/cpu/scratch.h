// Working memory that each thread keeps from call to call, so that kernels seldom allocate.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle::cpu {

inline constexpr size_t cache_line_bytes = 64;

// A thread's loans form a stack: it returns the latest first.
void* borrow_scratch(size_t bytes);
void return_scratch() noexcept;

// A local variable that holds `count` elements of any contents, aligned to a cache line. Other
// threads may use the memory while it lives.
template <class Element>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(static_cast<Element*>(borrow_scratch(static_cast<size_t>(count) * sizeof(Element)))) {
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { return_scratch(); }

  Element* data() const { return data_; }
  Element& operator[](int64_t index) const { return data_[index]; }

 private:
  Element* data_;
};

}  // namespace treadle::cpu
