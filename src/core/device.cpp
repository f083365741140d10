#include "core/device.h"

namespace treadle {

const char* Device::refuse(Target target) const {
  const bool needs_gpu = target == Target::cuda || target == Target::sm90;
  if (needs_gpu != is_gpu()) return needs_gpu ? "runs on a GPU" : "runs on the CPU";
  switch (target) {
    case Target::avx2: return has_avx2 ? nullptr : "needs AVX2";
    case Target::avx512: return has_avx512 ? nullptr : "needs AVX-512";
    case Target::neon: return has_neon ? nullptr : "needs NEON";
    case Target::sm90: return compute_capability == 90 ? nullptr : "needs a Hopper GPU (sm_90)";
    default: return nullptr;
  }
}

std::string Device::features() const {
  std::string list = is_gpu() ? "sm_" + std::to_string(compute_capability) : "baseline";
  if (has_avx2) list += " avx2";
  if (has_avx512) list += " avx512";
  if (has_neon) list += " neon";
  if (has_cublaslt) list += " cublaslt";
  return list;
}

}  // namespace treadle
