// A context on a CUDA device.
#pragma once

#include <memory>

#include "core/context.h"
#include "cuda/blas.h"
#include "cuda/runtime.h"

namespace treadle::cuda {

// Lets this thread allocate while one of its streams is being captured, which is when a framework
// may first ask for a context.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class Context final : public treadle_context {
 public:
  // Calls `prepare_kernels` with the device current.
  static std::unique_ptr<Context> create(int index, void (*prepare_kernels)(const Device&));

  explicit Context(Device device);
  ~Context() override;

  int enter() const override;
  void leave(int previous) const noexcept override;
  void check(void* stream) override;

  Fault* fault_flag() const { return fault_flag_; }

  // Only if the device `has_cublaslt`.
  const Blas& blas() const { return *blas_; }

 private:
  std::unique_ptr<Blas> blas_;
  Fault* fault_flag_ = nullptr;  // in mapped host memory, so both sides use this pointer
};

int device_count() noexcept;

inline const Context& context_of(const Launch& launch) {
  return static_cast<const Context&>(launch.context);
}

}  // namespace treadle::cuda
