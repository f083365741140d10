#include "core/tensor.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace treadle {
namespace {

// More than any memory holds, and little enough that a kernel can pad a size, widen its elements
// and count the bytes in 64 bits.
constexpr double largest_extent = 0x1p50;

// An aligned address of its own for a tensor without data. It is never read, but unlike null it may
// be offset.
uintptr_t stand_in_for(const treadle_tensor* source) {
  return (uintptr_t{1} << 62) + (reinterpret_cast<uintptr_t>(source) << 8);
}

std::string name_of(treadle_dtype dtype) {
  constexpr std::array kinds{"int", "uint", "float", "opaque", "bfloat", "complex"};
  if (dtype.code == TREADLE_BOOL) return "bool";
  std::string name = dtype.code < kinds.size() ? kinds.at(dtype.code)
                                               : "type " + std::to_string(dtype.code) + ", bits ";
  name += std::to_string(dtype.bits);
  return dtype.lanes == 1 ? name : name + " x " + std::to_string(dtype.lanes);
}

void read_layout(const treadle_tensor& source, Tensor& tensor) {
  require(source.ndim >= 0 && source.ndim <= max_rank, tensor.name, " has ", source.ndim,
          " axes, but the limit is ", max_rank);
  require(source.ndim == 0 || source.shape != nullptr, tensor.name, " has a null shape");
  tensor.rank = source.ndim;
  std::copy_n(source.shape, source.ndim, tensor.shape.begin());

  // Bounds are taken in floating point, which cannot overflow.
  double dense_bytes = size_of(tensor.dtype);
  double extent_bytes = 0;
  int64_t dense_stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    const int64_t size = tensor.shape[axis];
    require(size >= 0, tensor.name, " has a negative size in its shape ", tensor.sizes());
    if (size <= 1) continue;
    tensor.stride[axis] = source.strides != nullptr ? source.strides[axis] : dense_stride;
    dense_bytes *= static_cast<double>(size);
    extent_bytes += std::abs(static_cast<double>(tensor.stride[axis])) *
                    static_cast<double>(size - 1) * size_of(tensor.dtype);
    require(std::max(dense_bytes, extent_bytes) < largest_extent, tensor.name, " of shape ",
            tensor.sizes(), " spans 2^50 bytes or more");
    dense_stride *= size;
  }
}

}  // namespace

DType read_dtype(treadle_dtype dtype, const char* name) {
  if (dtype.lanes == 1) {
    if (dtype.code == TREADLE_FLOAT && dtype.bits == 16) return DType::float16;
    if (dtype.code == TREADLE_BFLOAT && dtype.bits == 16) return DType::bfloat16;
    if (dtype.code == TREADLE_FLOAT && dtype.bits == 32) return DType::float32;
    if (dtype.code == TREADLE_INT && dtype.bits == 32) return DType::int32;
    if (dtype.code == TREADLE_INT && dtype.bits == 64) return DType::int64;
    if (dtype.code == TREADLE_UINT && dtype.bits == 64) return DType::uint64;
    if (dtype.code == TREADLE_UINT && dtype.bits == 8) return DType::uint8;
    if (dtype.code == TREADLE_BOOL && dtype.bits == 8) return DType::boolean;
    if (dtype.code == TREADLE_INT && dtype.bits == 8) return DType::int8;
    if (dtype.code == TREADLE_INT && dtype.bits == 16) return DType::int16;
    if (dtype.code == TREADLE_FLOAT8_E4M3FN && dtype.bits == 8) return DType::float8;
  }
  fail(TREADLE_INVALID_DTYPE, name, " is ", name_of(dtype),
       ", but values must be float16, bfloat16 or float32, indices int32, and masks bool or uint8");
}

void append(std::string& message, DType dtype) {
  constexpr std::array names{"float16", "bfloat16", "float32", "int32",         "int64", "uint64",
                             "uint8",   "bool",     "int8",    "float8_e4m3fn", "int16"};
  message += names.at(static_cast<size_t>(dtype));
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (const int64_t size : sizes()) count *= size;
  return count;
}

Tensor TensorReader::required(const treadle_tensor* source, const char* name) const {
  require(source != nullptr, name, " is required");
  return optional(source, name);
}

Tensor TensorReader::optional(const treadle_tensor* source, const char* name) const {
  Tensor tensor;
  if (source == nullptr) return tensor;
  tensor.name = name;
  require(source->device.type == device_.id.type &&
              (!device_.is_gpu() || source->device.index == device_.id.index),
          name, " is on ", source->device, ", but the call runs on ", device_.id);
  tensor.dtype = read_dtype(source->dtype, name);
  read_layout(*source, tensor);

  const bool stands_in = source->data == nullptr && (planning_ || !device_.is_gpu());
  const uintptr_t address =
      (stands_in ? stand_in_for(source) : reinterpret_cast<uintptr_t>(source->data)) +
      source->byte_offset;
  tensor.data = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  if (tensor.elements() > 0) {
    require(planning_ || source->data != nullptr, name, " has null data");
    require(address % size_of(tensor.dtype) == 0, name, "'s data is not aligned to its ",
            size_of(tensor.dtype), "-byte elements");
  }
  return tensor;
}

void require_float(const Tensor& tensor) {
  if (is_float(tensor.dtype)) return;
  fail(TREADLE_INVALID_DTYPE, tensor.name, " is ", tensor.dtype,
       ", but must be float16, bfloat16 or float32");
}

void require_dtype(const Tensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return;
  fail(TREADLE_INVALID_DTYPE, tensor.name, " is ", tensor.dtype, ", but must be ", dtype);
}

void require_same_dtype(const Tensor& tensor, const Tensor& like) {
  if (tensor.dtype == like.dtype) return;
  fail(TREADLE_INVALID_DTYPE, tensor.name, " is ", tensor.dtype, ", but must be ", like.dtype,
       " as ", like.name, " is");
}

void require_shape(const Tensor& tensor, std::span<const int64_t> sizes) {
  require(std::ranges::equal(tensor.sizes(), sizes), tensor.name, " has shape ", tensor.sizes(),
          ", but must have ", sizes);
}

}  // namespace treadle
