// A valid call of `hadamard`, `hadamard_pair` or `hadamard_quantize`.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/loops.h"

namespace treadle::hadamard {

inline constexpr int max_block = 32768;
inline constexpr int max_order = 172;
inline constexpr int max_built_in_order = 28;

// A block has one scale, so a scale's offset is that of the block's first element, over `block`.
enum Operand : uint8_t { out_operand, x_operand, scales_operand, operand_count };

// `pre` or `post`: one factor for each column.
struct Factors {
  const std::byte* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::float32;
  bool present = false;
};

// One tensor's transform. Each row of `loops` is a whole number of blocks.
struct Part {
  std::byte* out = nullptr;  // may be `x`
  const std::byte* x = nullptr;
  float* scales = nullptr;  // of a quantized `out`
  Factors pre;
  Factors post;
  Loops<operand_count> loops;
};

// The M of H = M (Kronecker) H_2^p, already transposed if that was asked for. For a block that is a
// power of two, it is [1].
struct Base {
  int order = 1;
  bool is_callers = false;
  bool is_transposed = false;  // which `stride` and `negative` already allow for

  // The caller's matrix, which lies on the device.
  DType dtype = DType::float32;
  const std::byte* data = nullptr;
  std::array<int64_t, 2> stride{};

  // A built-in matrix: bit c of word r is set where M[r, c] is -1.
  std::array<uint32_t, max_built_in_order> negative{};

  TREADLE_HOST_DEVICE bool is_trivial() const { return order == 1 && !is_callers; }

  // The weight of segment `from` in segment `to`: of a built-in matrix, and where the caller's is.
  TREADLE_HOST_DEVICE float sign(int to, int from) const {
    return (negative[to] >> from & 1U) != 0 ? -1.0F : 1.0F;
  }
  TREADLE_HOST_DEVICE int64_t offset(int to, int from) const {
    return to * stride[0] + from * stride[1];
  }
};

// scale / sqrt(block), as two factors around the sums. The first is a power of two from about
// 1 / block to 1, so sums that would be exact stay exact, yet none overflows unless a result does.
struct Scaling {
  float before = 1;
  float after = 1;
};

struct Problem {
  DType dtype = DType::float32;
  DType out_dtype = DType::float32;  // `dtype`, or int8 or float8 for codes
  int block = 1;
  Base base;
  Scaling scaling;
  std::array<Part, 2> parts;  // either may be empty

  // A block is `base.order` segments of this many elements, a power of two. Butterflies work within
  // a segment, and the base mixes segments.
  int segment() const { return block / base.order; }

  bool is_quantized() const { return !is_float(out_dtype); }
  bool empty() const { return parts[0].loops.elements() == 0 && parts[1].loops.elements() == 0; }
};

}  // namespace treadle::hadamard
