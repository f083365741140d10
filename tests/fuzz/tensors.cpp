// A call's tensors: their layouts, their faults and their memory.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "call.h"

namespace treadle::fuzz {
namespace {

constexpr size_t most_bytes = size_t{1} << 20;  // of one tensor that has memory

size_t bytes_of(treadle_dtype dtype) { return std::max(dtype.bits / 8, 1); }

bool is_index(treadle_dtype dtype) { return dtype.code == TREADLE_INT && dtype.bits >= 32; }

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride = times(stride, std::max<int64_t>(shape[axis], 1));
  }
  return strides;
}

// Calls `visit(first, count)` on runs of neighbouring elements, in order.
template <class Visit>
void for_each_run(std::byte* first, std::span<const int64_t> shape,  // NOLINT(*-recursion)
                  std::span<const int64_t> strides, int64_t element_bytes, const Visit& visit) {
  if (shape.empty()) return visit(first, 1);
  if (shape.size() == 1 && strides[0] == 1) return visit(first, shape[0]);
  for (int64_t index = 0; index < shape[0]; ++index) {
    for_each_run(first + index * strides[0] * element_bytes, shape.subspan(1), strides.subspan(1),
                 element_bytes, visit);
  }
}

// Random bytes. Tame ones are modest numbers in every float type, and the others are anything.
std::vector<std::byte> noise(bool is_tame) {
  std::minstd_rand random;
  std::vector<std::byte> bytes(most_bytes + 1024);
  for (size_t at = 0; at < bytes.size(); ++at) {
    const auto any = static_cast<uint8_t>(random() >> 8);
    bytes[at] = static_cast<std::byte>(is_tame && at % 2 == 1 ? (any & 0x83) | 0x3c : any);
  }
  return bytes;
}

template <class Item>
const Item* copy_to(Arena& arena, const std::vector<Item>& items) {
  auto* copy = reinterpret_cast<Item*>(arena.allocate(items.size() * sizeof(Item)).data());
  std::ranges::copy(items, copy);
  return copy;
}

}  // namespace

struct Call::View {
  Shape shape;
  Shape strides;
  treadle_dtype dtype;
  treadle_device device;
  size_t skew = 0;             // of its memory, in bytes
  bool shares = false;         // whether it lies in another's memory, if it fits
  std::byte* first = nullptr;  // null if it has no memory

  template <class Visit>
  void for_each(const Visit& visit) const {
    if (first != nullptr) for_each_run(first, shape, strides, bytes_of(dtype), visit);
  }
};

// Permuted, padded, reversed or repeated.
Shape Call::strides_for(const Shape& shape, int first_dense_axis, bool may_repeat) {
  Shape strides = dense_strides(shape);
  const auto free_axes = std::min<int64_t>(first_dense_axis, std::ssize(shape));
  if (is_dense_ || free_axes == 0 || !one_in(2)) return strides;
  std::vector<int> order(free_axes);
  std::iota(order.rbegin(), order.rend(), 0);
  if (one_in(2)) std::swap(order[below(free_axes)], order[below(free_axes)]);
  int64_t stride = strides[free_axes - 1];
  for (const int axis : order) {
    if (one_in(4)) stride = plus(stride, is_vast_ && one_in(2) ? extreme() : pick({1, 3, 8, 16}));
    strides[axis] = one_in(8) ? -stride : stride;
    if (may_repeat && one_in(10)) strides[axis] = 0;
    if (shape[axis] == 1 && one_in(4)) strides[axis] = extreme();
    stride = times(stride, std::max<int64_t>(shape[axis], 1));
  }
  return strides;
}

void Call::spoil(View& view) {
  const int axis = below(std::max<int64_t>(std::ssize(view.shape), 1));
  const auto wrong = [&](int64_t valid) {
    return pick<int64_t>({valid ^ 1, between(0, 8) - 2, valid / 2, extreme(), -extreme() - 1});
  };
  switch (below(view.shape.empty() ? 5 : 8)) {
    case 0:
      view.dtype = pick({float16, bfloat16, float32, float8, int8, int16, int32, int64, uint8,
                         boolean, treadle_dtype{static_cast<uint8_t>(below(256)), 32, 1},
                         treadle_dtype{TREADLE_FLOAT, 64, 1}, treadle_dtype{TREADLE_FLOAT, 16, 2}});
      break;
    case 1: view.device = {below(4), below(3) - 1}; break;
    case 2: view.skew += below(8); break;
    case 3: view.shares = true; break;
    case 4:
      view.shape.insert(view.shape.begin(), pick({1, 1, 5, 9}), 1);
      view.strides = dense_strides(view.shape);
      break;
    case 5:
      view.shape.erase(view.shape.begin() + axis,
                       one_in(2) ? view.shape.end() : view.shape.begin() + axis + 1);
      view.strides.resize(view.shape.size());
      break;
    case 6: view.shape[axis] = wrong(view.shape[axis]); break;
    default: view.strides[axis] = wrong(view.strides[axis]);
  }
}

// Exactly the bytes from its lowest element to its highest, unless they are too many.
void Call::give_memory(View& view) {
  if (!std::ranges::all_of(view.shape, [](int64_t size) { return size > 0; })) return;
  const auto element_bytes = static_cast<double>(bytes_of(view.dtype));
  double dense = element_bytes, before = 0, extent = element_bytes;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const double reach = element_bytes * static_cast<double>(view.strides[axis]) *
                         static_cast<double>(view.shape[axis] - 1);
    dense *= static_cast<double>(view.shape[axis]);
    before -= std::min(reach, 0.0);
    extent += std::abs(reach);
  }
  if (!has_data_ || device_.type != TREADLE_CPU || std::max(dense, extent) > most_bytes ||
      arena_.is_half_full()) {
    can_run_ = false;
    return;
  }

  const auto bytes = static_cast<size_t>(extent);
  std::span<std::byte> storage;
  if (view.shares && !storages_.empty()) storage = storages_[below(std::ssize(storages_))];
  if (storage.size() >= bytes) {
    storage = storage.subspan(between(0, storage.size() - bytes) & ~7, bytes);
  } else {
    static const std::vector tame = noise(true), wild = noise(false);
    storage = storages_.emplace_back(arena_.allocate(bytes, view.skew));
    if (!one_in(8))
      std::memcpy(storage.data(), &(one_in(4) ? wild : tame)[sizeof(float) * below(256)], bytes);
  }
  view.first = storage.data() + static_cast<size_t>(before);
}

Call::View Call::view_of(const Shape& shape, treadle_dtype dtype, int first_dense_axis,
                         bool may_repeat) {
  View view{shape, strides_for(shape, first_dense_axis, may_repeat), dtype, device_};
  if (!is_dense_ && one_in(4)) view.skew = below(16) * bytes_of(dtype);
  if (goes_wrong()) spoil(view);
  give_memory(view);
  return view;
}

const treadle_tensor* Call::publish(const View& view) {
  auto address = reinterpret_cast<uintptr_t>(view.first);
  if (view.first == nullptr && has_data_ && !is_index(view.dtype) && !one_in(8)) {
    // An address that is never used, since no kernel runs or the tensor is empty.
    address = (uintptr_t{1} << 62) + (static_cast<uintptr_t>(below(256)) << pick({8, 20, 50})) +
              view.skew;
  }
  const uint64_t offset = address != 0 && one_in(4) ? below(256) : 0;
  const bool omits_strides = view.strides == dense_strides(view.shape) && one_in(2);
  treadle_tensor tensor{.data = reinterpret_cast<void*>(address - offset),
                        .device = view.device,
                        .ndim = static_cast<int32_t>(view.shape.size()),
                        .dtype = view.dtype,
                        .shape = copy_to(arena_, view.shape),
                        .strides = omits_strides ? nullptr : copy_to(arena_, view.strides),
                        .byte_offset = offset};
  if (goes_wrong()) {
    switch (below(4)) {
      case 0: return nullptr;
      case 1: tensor.data = nullptr; break;
      case 2: tensor.shape = nullptr; break;
      default: tensor.ndim = pick({-1, INT32_MIN, INT32_MAX});
    }
  }
  return copy_to(arena_, std::vector{tensor});
}

const treadle_tensor* Call::tensor(Access access, const Shape& shape, treadle_dtype dtype,
                                   int first_dense_axis) {
  const View view = view_of(shape, dtype, first_dense_axis, access == Access::read);
  if (access == Access::write) {
    outputs_.emplace_back([this, view] {
      view.for_each([&](const std::byte* run, int64_t count) {
        arena_.remember({run, count * bytes_of(view.dtype)});
      });
    });
  }
  return publish(view);
}

std::pair<const treadle_tensor*, const treadle_tensor*> Call::in_and_out(const Shape& shape,
                                                                         treadle_dtype dtype) {
  const treadle_tensor* out = output(shape, dtype);
  return {one_in(4) ? out : input(shape, dtype), out};
}

const treadle_tensor* Call::indices(const Shape& shape,
                                    const std::function<int64_t(int64_t)>& value,
                                    treadle_dtype dtype) {
  const View view = view_of(shape, dtype, TREADLE_MAX_RANK, false);
  const size_t bytes = bytes_of(view.dtype);
  int64_t number = 0;
  view.for_each([&](std::byte* run, int64_t count) {
    for (int64_t at = 0; at < count; ++at) {
      const int64_t index = integer(value(number++));
      std::memcpy(run + at * bytes, &index, bytes);  // its low bytes come first
    }
  });
  return publish(view);
}

const treadle_tensor* Call::tensors(Access access, const Shape& shape,
                                    const std::vector<treadle_dtype>& dtypes) {
  std::vector<treadle_tensor> items;
  for (const treadle_dtype dtype : dtypes) {
    const treadle_tensor* item = tensor(access, shape, dtype);
    if (item == nullptr) return nullptr;
    items.push_back(*item);
  }
  return copy_to(arena_, items);
}

void Call::remember_outputs() {
  for (const auto& remember : outputs_) remember();
}

}  // namespace treadle::fuzz
