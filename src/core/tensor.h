// A caller's tensor after the checks that every operation makes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/device.h"
#include "core/dtype.h"

namespace treadle {

inline constexpr int max_rank = TREADLE_MAX_RANK;

struct Tensor {
  const char* name = nullptr;  // the argument's; null for an optional tensor that was left out
  std::byte* data = nullptr;   // the first element; when planning, only its alignment has a meaning
  DType dtype = DType::float32;
  int rank = 0;
  std::array<int64_t, max_rank> shape{};
  std::array<int64_t, max_rank> stride{};  // in elements; 0 for an axis of size 0 or 1

  explicit operator bool() const { return name != nullptr; }
  std::span<const int64_t> sizes() const { return {shape.data(), static_cast<size_t>(rank)}; }
  int64_t elements() const;
};

// Reads the tensors of one call. Sizes and byte extents that pass fit 50 bits.
class TensorReader {
 public:
  TensorReader(const Device& device, bool planning) : device_(device), planning_(planning) {}

  Tensor required(const treadle_tensor* source, const char* name) const;
  Tensor optional(const treadle_tensor* source, const char* name) const;

  const Device& device() const { return device_; }

  // When planning, data may be null: it must not be read, nor compared for overlap.
  bool planning() const { return planning_; }

  // Whether the host can check indices such as lengths and page ids. GPU kernels do so themselves.
  bool can_read_values() const { return !planning_ && !device_.is_gpu(); }

 private:
  const Device& device_;
  bool planning_;
};

DType read_dtype(treadle_dtype dtype, const char* name);

void require_float(const Tensor& tensor);
void require_dtype(const Tensor& tensor, DType dtype);
void require_same_dtype(const Tensor& tensor, const Tensor& like);
void require_shape(const Tensor& tensor, std::span<const int64_t> sizes);

}  // namespace treadle
