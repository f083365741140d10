// Devices, dtypes and tensor views. Part of treadle.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "treadle/cpp/error.hpp"
#include "treadle/treadle.h"

namespace treadle {
inline namespace v0 {

inline constexpr treadle_device cpu{TREADLE_CPU, 0};
constexpr treadle_device cuda(int32_t index = 0) { return {TREADLE_CUDA, index}; }

// It precedes the dtypes, since GCC would otherwise say that its int8 shadows theirs.
enum class CacheFormat : uint8_t {
  plain = TREADLE_CACHE_PLAIN,
  int8 = TREADLE_CACHE_INT8,
  int4 = TREADLE_CACHE_INT4,
  fp8 = TREADLE_CACHE_FP8,
};

inline constexpr treadle_dtype float16{TREADLE_FLOAT, 16, 1};
inline constexpr treadle_dtype bfloat16{TREADLE_BFLOAT, 16, 1};
inline constexpr treadle_dtype float32{TREADLE_FLOAT, 32, 1};
inline constexpr treadle_dtype float8_e4m3fn{TREADLE_FLOAT8_E4M3FN, 8, 1};
inline constexpr treadle_dtype int8{TREADLE_INT, 8, 1};
inline constexpr treadle_dtype uint8{TREADLE_UINT, 8, 1};
inline constexpr treadle_dtype int16{TREADLE_INT, 16, 1};
inline constexpr treadle_dtype int32{TREADLE_INT, 32, 1};
inline constexpr treadle_dtype int64{TREADLE_INT, 64, 1};
inline constexpr treadle_dtype boolean{TREADLE_BOOL, 8, 1};

// A shape, or strides in elements.
class Sizes {
 public:
  Sizes() = default;
  Sizes(std::initializer_list<int64_t> sizes) : Sizes(std::span(sizes.begin(), sizes.size())) {}
  explicit Sizes(std::span<const int64_t> sizes) : count_(static_cast<int32_t>(sizes.size())) {
    if (sizes.size() > values_.size()) {
      throw Error(TREADLE_INVALID_VALUE, "a tensor has " + std::to_string(sizes.size()) +
                                             " axes, but the limit is " +
                                             std::to_string(values_.size()));
    }
    std::copy(sizes.begin(), sizes.end(), values_.begin());
  }

  const int64_t* data() const { return values_.data(); }
  int32_t size() const { return count_; }

 private:
  std::array<int64_t, TREADLE_MAX_RANK> values_{};
  int32_t count_ = 0;
};

// A view that borrows its elements and owns its shape. The default one is an absent tensor.
class Tensor {
 public:
  Tensor() = default;

  // Dense, last axis fastest.
  Tensor(const void* data, treadle_dtype dtype, const Sizes& shape, treadle_device device = cpu)
      : data_(data), device_(device), dtype_(dtype), shape_(shape) {}

  Tensor with_strides(const Sizes& strides) const {
    if (strides.size() != shape_.size()) {
      throw Error(TREADLE_INVALID_VALUE, "a tensor has " + std::to_string(shape_.size()) +
                                             " axes, but " + std::to_string(strides.size()) +
                                             " strides");
    }
    Tensor strided = *this;
    strided.strides_ = strides;
    return strided;
  }

  explicit operator bool() const { return dtype_.bits != 0; }

  // The C struct, which points into this object.
  treadle_tensor view() const {
    // One struct serves inputs and outputs; the library writes only to the latter.
    void* data = const_cast<void*>(data_);  // NOLINT(cppcoreguidelines-pro-type-const-cast)
    const int64_t* strides = strides_.size() > 0 ? strides_.data() : nullptr;
    return {data, device_, shape_.size(), dtype_, shape_.data(), strides, 0};
  }

 private:
  const void* data_ = nullptr;
  treadle_device device_ = cpu;
  treadle_dtype dtype_{};
  Sizes shape_;
  Sizes strides_;
};

}  // namespace v0
}  // namespace treadle
