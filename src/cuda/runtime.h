// What the code that loads and launches kernels needs of the CUDA runtime and of a context. nvcc
// parses this five times for each file, so it leaves out context.h and its standard headers.
#pragma once

#include <cuda_runtime_api.h>

#include "core/context.h"
#include "core/fault.h"

namespace treadle::cuda {

// `Device::code_version` of the current device.
int code_version();

// Of the current device. A block can have 1 KB less, from Ampere on.
int shared_bytes_per_sm();

// Throws unless `status` is success. `action` completes "could not ...".
void check_status(cudaError_t status, const char* action);

// Where a kernel stores what it finds wrong.
Fault* fault_flag_of(const Launch& launch);

inline cudaStream_t stream_of(const Launch& launch) {
  return static_cast<cudaStream_t>(launch.stream);
}

}  // namespace treadle::cuda
