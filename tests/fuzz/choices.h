// A fuzzer's bytes, read as a series of choices. Once they run out, each choice is the first.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

namespace treadle::fuzz {

class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  // Both ends are included, and neither is negative.
  int64_t between(int64_t least, int64_t most) {
    const auto count = static_cast<uint64_t>(most - least) + 1;
    uint64_t value = 0;
    for (uint64_t left = count - 1; left > 0 && !bytes_.empty(); left >>= 8) {
      value = value << 8 | bytes_.front();
      bytes_ = bytes_.subspan(1);
    }
    return least + static_cast<int64_t>(value % count);
  }

  int below(int64_t count) { return static_cast<int>(between(0, count - 1)); }
  bool one_in(int count) { return below(count) == count - 1; }

  template <class Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[below(std::ssize(values))];
  }

 private:
  std::span<const uint8_t> bytes_;
};

}  // namespace treadle::fuzz
