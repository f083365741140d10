// CUDA's statuses as exceptions.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace decoder {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("could not ") + action + ": " + cudaGetErrorString(status));
}

}  // namespace decoder
