// cuBLASLt, loaded at run time, so that the library neither links it nor needs it.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>

#include "core/context.h"
#include "core/dtype.h"

namespace treadle::cuda {

// A strided batch of matrices in BLAS's terms. Each is stored column by column.
struct BlasLayout {
  DType dtype = DType::float32;
  bool transposed = false;   // what is stored is the operand's transpose
  int64_t leading = 0;       // elements from one stored column to the next
  int64_t batch_stride = 0;  // elements from one matrix to the next
  uint32_t alignment = 0;    // of every matrix's address, in bytes

  auto operator<=>(const BlasLayout&) const = default;
};

// out [m, n] = alpha * left [m, k] @ right [k, n] + bias [m] + beta * out. All that the choice of
// algorithm depends on.
struct Gemm {
  // No algorithm asks for more, and stopping here keeps the choice independent of addresses.
  static constexpr uint32_t full_alignment = 16;

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int32_t batch = 1;
  BlasLayout left;
  BlasLayout right;
  BlasLayout out;               // never transposed
  uint32_t bias_alignment = 0;  // 0 without a bias, which is dense and has out's dtype
  bool allows_tf32 = false;

  auto operator<=>(const Gemm&) const = default;
};

struct GemmData {
  const void* left;
  const void* right;
  const void* bias;
  void* out;
  float alpha = 1;
  float beta = 0;  // with 0, out is not read
};

class Blas {
 public:
  // The first call looks for the library and loads it.
  static bool is_installed();

  // For the current device, and only if it is installed.
  static std::unique_ptr<Blas> create();

  // What cuBLAS's manual recommends.
  static size_t workspace_bytes(const Device& device) {
    return size_t{device.compute_capability >= 90 ? 32U : 4U} << 20U;
  }

  Blas() = default;
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  virtual ~Blas() = default;

  // Enqueues the product, with all sums in float32. False if cuBLASLt has no algorithm for it.
  // Thread-safe.
  [[nodiscard]] virtual bool multiply(const Gemm& gemm, const GemmData& data,
                                      const Launch& launch) const = 0;
};

}  // namespace treadle::cuda
