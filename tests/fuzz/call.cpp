// A call's sizes, options and structs. tensors.cpp has its tensors.
#include "call.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace treadle::fuzz {

int64_t times(int64_t a, int64_t b) { return b != 0 && a > INT64_MAX / b ? INT64_MAX : a * b; }

int64_t plus(int64_t a, int64_t b) { return a > INT64_MAX - b ? INT64_MAX : a + b; }

Shape joined(Shape first, const Shape& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

Call::Call(std::span<const uint8_t> bytes, treadle_device device)
    : Choices(bytes),
      device_(device),
      faults_in_256_(pick({0, 0, 4, 16})),
      is_vast_(one_in(device.type == TREADLE_CPU ? 6 : 2)),
      is_dense_(one_in(device.type == TREADLE_CPU ? 4 : 2)),
      has_data_(!one_in(16)),
      is_valid_(!is_vast_),
      can_run_(has_data_ && device.type == TREADLE_CPU) {}

bool Call::goes_wrong() {
  const bool is_wrong = faults_in_256_ > 0 && below(256) >= 256 - faults_in_256_;
  is_valid_ = is_valid_ && !is_wrong;
  return is_wrong;
}

// Where an int, an int64_t, a product of two sizes or one of the library's limits gives out.
int64_t Call::extreme() {
  if (one_in(16)) return pick<int64_t>({(1 << 30) - (1 << 16), INT64_MAX});
  const int64_t power = one_in(4) ? between(34, pick({50, 50, 62})) : between(8, 33);
  return (int64_t{1} << power) + pick({0, 0, -1, 1, -128});
}

int64_t Call::size(int64_t most, int64_t least) {
  if (is_vast_ && one_in(3)) return extreme();
  const int64_t any = between(1, most);
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(any)));
  if (one_in(is_vast_ ? 6 : 40)) return least;
  return pick({any, any, power, power, power + 1, any % 4 + 1});
}

int64_t Call::limited(int64_t usual, int64_t limit) {
  if (goes_wrong()) return pick({int64_t{0}, limit + 1, extreme()});
  const auto any = static_cast<uint64_t>(between(1, one_in(8) ? limit : usual));
  return static_cast<int64_t>(one_in(2) ? std::bit_floor(any) : any);
}

Shape Call::batch(int axes) {
  Shape shape(one_in(8) ? between(0, axes) : between(0, std::min(axes, 2)));
  for (int64_t& axis : shape) axis = size(shape.size() > 2 ? 2 : 5);
  return shape;
}

Shape Call::broadcast(Shape shape) {
  for (int64_t& axis : shape) axis = one_in(3) ? 1 : axis;
  if (one_in(2)) shape.erase(shape.begin(), shape.begin() + between(0, std::ssize(shape)));
  return shape;
}

int64_t Call::integer(int64_t valid) {
  if (!goes_wrong()) return valid;
  return pick<int64_t>({between(0, 12) - 3, valid ^ 1, plus(std::max<int64_t>(valid, 0), 1),
                        extreme(), -extreme(), INT32_MAX, INT32_MIN, INT64_MIN});
}

double Call::real(double valid) {
  using Limits = std::numeric_limits<double>;
  if (!goes_wrong()) return valid;
  const double magnitude = pick({0.0, 1.0, 1e-320, 1e-45, 1e-30, 1 - 1e-16, 1e30, 1.7e38, 3.4e38,
                                 1e300, Limits::infinity(), Limits::quiet_NaN()});
  return one_in(2) ? -magnitude : magnitude;
}

void* Call::seal(const void* value, size_t size) {
  constexpr size_t largest = 8192;
  size_t claimed = size;
  if (goes_wrong()) {
    claimed = pick<size_t>({sizeof(size_t) * below(size / sizeof(size_t)),
                            size + sizeof(size_t) * below(600),
                            static_cast<size_t>(integer(extreme())), size + below(16) - 8});
  }
  const std::span copy =
      arena_.allocate(claimed > largest ? size : std::max(claimed, sizeof claimed));
  std::memcpy(copy.data(), value, std::min(size, copy.size()));
  std::memcpy(copy.data(), &claimed, sizeof claimed);
  if (copy.size() > size && one_in(2)) copy.back() = std::byte{1};
  return goes_wrong() && one_in(4) ? nullptr : copy.data();
}

void Call::costs(const Shape& factors) {
  constexpr int64_t most_steps = 20'000'000;
  int64_t steps = 1;
  for (const int64_t factor : factors) steps = times(steps, factor);
  can_run_ = can_run_ && steps <= most_steps;
}

}  // namespace treadle::fuzz
