// What the tests of the tile verbs share.
#pragma once

#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <vector>

namespace treadle::cuda {

inline void succeed(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class Value>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<Value>& values) : size_(values.size()) {
    succeed(cudaMalloc(&data_, size_ * sizeof(Value)));
    succeed(cudaMemcpy(data_, values.data(), size_ * sizeof(Value), cudaMemcpyHostToDevice));
  }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  Value* data() const { return data_; }

  // Waits for the kernels so far.
  std::vector<Value> read() const {
    succeed(cudaGetLastError());
    std::vector<Value> values(size_);
    succeed(cudaMemcpy(values.data(), data_, size_ * sizeof(Value), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  Value* data_ = nullptr;
  size_t size_;
};

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "needs a GPU";
  }

  // The architecture that the device's code for `kernel` was built for.
  template <class Kernel>
  static int version_of(Kernel* kernel) {
    cudaFuncAttributes attributes{};
    succeed(cudaFuncGetAttributes(&attributes, kernel));
    return attributes.ptxVersion;
  }
};

}  // namespace treadle::cuda
