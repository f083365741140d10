// Makes up one call's arguments. An operation's recipe asks for valid ones, and in a careless call
// a few of them then go wrong. Only one rule always holds: memory that the library may touch
// exists.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "arena.h"
#include "choices.h"
#include "treadle/treadle.h"

namespace treadle::fuzz {

using Shape = std::vector<int64_t>;

inline constexpr treadle_dtype float16{TREADLE_FLOAT, 16, 1};
inline constexpr treadle_dtype bfloat16{TREADLE_BFLOAT, 16, 1};
inline constexpr treadle_dtype float32{TREADLE_FLOAT, 32, 1};
inline constexpr treadle_dtype float8{TREADLE_FLOAT8_E4M3FN, 8, 1};
inline constexpr treadle_dtype int8{TREADLE_INT, 8, 1};
inline constexpr treadle_dtype int16{TREADLE_INT, 16, 1};
inline constexpr treadle_dtype int32{TREADLE_INT, 32, 1};
inline constexpr treadle_dtype int64{TREADLE_INT, 64, 1};
inline constexpr treadle_dtype uint8{TREADLE_UINT, 8, 1};
inline constexpr treadle_dtype boolean{TREADLE_BOOL, 8, 1};

// Of sizes, which are not negative. Both stop at the largest int64_t.
int64_t times(int64_t a, int64_t b);
int64_t plus(int64_t a, int64_t b);

// `first` followed by `rest`.
Shape joined(Shape first, const Shape& rest);

enum class Access : uint8_t { read, write };

class Call : public Choices {
 public:
  Call(std::span<const uint8_t> bytes, treadle_device device);

  // ---- Sizes and options

  // From `least` to about `most`, often near a power of two. In a vast call it may be anything.
  int64_t size(int64_t most, int64_t least = 0);

  // From 1 to `usual`, or now and then to the library's limit.
  int64_t limited(int64_t usual, int64_t limit);

  // Up to `axes` small sizes.
  Shape batch(int axes);

  // A shape that broadcasts to this one.
  Shape broadcast(Shape shape);

  treadle_dtype any_half() { return pick({bfloat16, float16}); }
  treadle_dtype any_float() { return pick({float32, bfloat16, float16}); }

  // These give their argument, unless they go wrong.
  int64_t integer(int64_t valid);
  int32_t option(int64_t valid) { return static_cast<int32_t>(integer(valid)); }
  double real(double valid);
  bool goes_wrong();

  // ---- Tensors

  // Its axes from `first_dense_axis` on are dense.
  const treadle_tensor* tensor(Access access, const Shape& shape, treadle_dtype dtype,
                               int first_dense_axis = TREADLE_MAX_RANK);
  const treadle_tensor* input(const Shape& shape, treadle_dtype dtype) {
    return tensor(Access::read, shape, dtype);
  }
  const treadle_tensor* output(const Shape& shape, treadle_dtype dtype) {
    return tensor(Access::write, shape, dtype);
  }
  const treadle_tensor* optional(Access access, const Shape& shape, treadle_dtype dtype) {
    return one_in(2) ? tensor(access, shape, dtype) : nullptr;
  }

  // An input and an output that are alike, and may be one and the same.
  std::pair<const treadle_tensor*, const treadle_tensor*> in_and_out(const Shape& shape,
                                                                     treadle_dtype dtype);

  // `value` is given each element's number, in order.
  const treadle_tensor* indices(const Shape& shape, const std::function<int64_t(int64_t)>& value,
                                treadle_dtype dtype = int32);

  // An array with a tensor for each dtype.
  const treadle_tensor* tensors(Access access, const Shape& shape,
                                const std::vector<treadle_dtype>& dtypes);

  // ---- Structs

  // A copy with room for just its `struct_size`, which may go wrong.
  template <class Struct>
  Struct* sealed(const Struct& value) {
    return static_cast<Struct*>(seal(&value, sizeof value));
  }

  // ---- The whole call

  // Notes that running it takes about as many steps as the product of these.
  void costs(const Shape& factors);

  bool is_valid() const { return is_valid_; }  // false means that it may not be
  bool can_run() const { return can_run_; }    // false if it is too large, or on a GPU
  Arena& arena() { return arena_; }
  void remember_outputs();

 private:
  struct View;

  int64_t extreme();
  Shape strides_for(const Shape& shape, int first_dense_axis, bool may_repeat);
  void spoil(View& view);
  void give_memory(View& view);
  View view_of(const Shape& shape, treadle_dtype dtype, int first_dense_axis, bool may_repeat);
  const treadle_tensor* publish(const View& view);
  void* seal(const void* value, size_t size);

  treadle_device device_;
  int faults_in_256_;
  bool is_vast_;
  bool is_dense_;
  bool has_data_;
  bool is_valid_;
  bool can_run_;
  Arena arena_;
  std::vector<std::span<std::byte>> storages_;
  std::vector<std::function<void()>> outputs_;  // each remembers one
};

}  // namespace treadle::fuzz
