#include "cuda/sm90/row_map.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <limits>

#include "core/error.h"
#include "cuda/runtime.h"

namespace treadle::cuda::sm90 {
namespace {

constexpr int64_t element_bytes = 2;
constexpr int64_t alignment = 16;
constexpr int64_t stride_limit = int64_t{1} << 40;

// Asking the runtime for it keeps libcuda out of the link.
PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static void* const function = [] {
    void* found = nullptr;
    check_status(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                                  cudaEnableDefault, nullptr),
                 "find the driver's tensor map encoder");
    if (found == nullptr) fail(TREADLE_DEVICE_ERROR, "the driver has no tensor map encoder");
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// A thread that has not used CUDA has a current device, but no context for driver calls.
void bind_thread() {
  int device = 0;
  check_status(cudaGetDevice(&device), "get the current device");
  check_status(cudaSetDevice(device), "bind this thread to its device");
}

// A ragged tensor's rows, counted through its whole batch.
struct Flattened {
  explicit Flattened(const RowMap::Tensor& tensor)
      : row{tensor.row.size, tensor.row.size == 1 ? tensor.batch.stride : tensor.row.stride} {
    if (row.stride != 0) batch_rows = tensor.batch.stride / row.stride;
    const int64_t later = std::max<int64_t>(tensor.batch.size - 1, 0);
    is_exact = batch_rows * row.stride == tensor.batch.stride &&
               batch_rows <=
                   (std::numeric_limits<int>::max() - 1 - row.size) / std::max<int64_t>(later, 1);
    if (is_exact) row.size += later * batch_rows;
  }

  RowMap::Axis row;
  int64_t batch_rows = 0;
  bool is_exact;
};

cuuint64_t bytes(const RowMap::Axis& axis) { return axis.stride * element_bytes; }

}  // namespace

const char* RowMap::refuse(const Tensor& tensor) {
  if (reinterpret_cast<uintptr_t>(tensor.data) % alignment != 0) {
    return "needs tensors that start at multiples of 16 bytes";
  }
  for (const Axis& axis : {tensor.batch, tensor.row, tensor.head}) {
    if (bytes(axis) >= stride_limit) return "needs strides from 0 to below 2^40 bytes";
    if (bytes(axis) % alignment != 0) return "needs strides that are multiples of 16 bytes";
  }
  if (tensor.ragged && !Flattened(tensor).is_exact) {
    return "needs, with lengths, a batch stride of whole rows, and fewer than 2^31 of them in all";
  }
  return nullptr;
}

void RowMap::prepare() { encoder(); }

RowMap RowMap::of(const Tensor& tensor, int box_rows, int panel_columns, Fetch fetch) {
  constexpr int64_t wrap = (int64_t{1} << 62) / span * 4 / element_bytes;
  const Flattened flattened(tensor);
  const Axis row = tensor.ragged ? flattened.row : tensor.row;
  using Axes = std::array<Axis, rank - 1>;
  const Axes axes = tensor.ragged ? Axes{{{span, row.stride},
                                          {row.size + 1, row.stride},
                                          tensor.head,
                                          {span + 1, -row.stride & (wrap - 1)}}}
                                  : Axes{{row, {1, 0}, tensor.head, tensor.batch}};
  std::array<cuuint64_t, rank> sizes{static_cast<cuuint64_t>(tensor.channels)};
  std::array<cuuint64_t, rank - 1> strides{};
  for (size_t i = 0; i < axes.size(); ++i) {
    sizes[i + 1] = axes[i].size;
    strides[i] = bytes(axes[i]);
  }
  const std::array<cuuint32_t, rank> box{static_cast<cuuint32_t>(panel_columns),
                                         static_cast<cuuint32_t>(box_rows), 1, 1, 1};
  const std::array<cuuint32_t, rank> steps{1, 1, 1, 1, 1};

  RowMap result{.ragged = tensor.ragged, .batch_rows = static_cast<int>(flattened.batch_rows)};
  const auto encode = [&] {
    return encoder()(&result.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, tensor.data, sizes.data(),
                     strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                     panel_columns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                     fetch == Fetch::one_line ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                              : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    bind_thread();
    status = encode();
  }
  if (status != CUDA_SUCCESS) {
    fail(TREADLE_DEVICE_ERROR, "could not encode a tensor map: driver error ", int{status});
  }
  return result;
}

}  // namespace treadle::cuda::sm90
