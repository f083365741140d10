// What kernel selection knows of a device. Plain data, so GPU dispatch is testable without a GPU.
#pragma once

#include <cstdint>
#include <string>

#include "treadle/treadle.h"

namespace treadle {

// What a kernel's code needs in order to run.
enum class Target : uint8_t {
  baseline,  // any CPU
  avx2,      // with FMA and F16C
  avx512,    // F, BW, DQ and VL
  neon,
  cuda,  // any supported GPU
  sm90,  // Hopper's own instructions, which later GPUs lack
};

struct Device {
  treadle_device id{TREADLE_CPU, 0};
  std::string name;

  // CPU
  bool has_avx2 = false;
  bool has_avx512 = false;
  bool has_neon = false;
  int threads = 0;  // 0 follows the host program's OpenMP setting

  // GPU
  int compute_capability = 0;  // 90 for 9.0
  int code_version = 0;        // the capability that the portable kernels it runs were built for
  int multiprocessors = 0;
  int shared_bytes_per_sm = 0;
  int64_t l2_bytes = 0;
  bool has_cublaslt = false;

  bool is_gpu() const { return id.type == TREADLE_CUDA; }

  // Why this device cannot run the target's code, or null if it can.
  const char* refuse(Target target) const;

  // "avx2 avx512", or "sm_90 cublaslt".
  std::string features() const;
};

}  // namespace treadle
