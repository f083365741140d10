// Random access into `Loops`, for threads that each know only their own number.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/integer.h"
#include "core/loops.h"

namespace treadle::cuda {

// Threads number their work in 32 bits, since a 64-bit division costs as much as the rest of a
// kernel that moves memory. A larger problem takes several launches. Offsets keep 64 bits.
inline constexpr int64_t most_walk_elements = int64_t{1} << 30;

// Part of a larger set of loops.
template <size_t operands>
struct Slice {
  Loops<operands> loops;
  Offsets<operands> origin{};
  int64_t first_column = 0;

  // Steps `begin` up to `end` of one loop.
  Slice narrowed(int level, int64_t begin, int64_t end) const {
    Slice slice = *this;
    slice.loops.loop[level].size = end - begin;
    for (size_t operand = 0; operand < operands; ++operand) {
      slice.origin[operand] += begin * loops.loop[level].stride[operand];
    }
    if (level == 0) slice.first_column += begin;
    return slice;
  }
};

// Visits slices of 1 to `most` elements that cover `whole`. Rows are cut only at multiples of
// `most`.
template <size_t operands, class Visitor>
void for_each_slice(const Slice<operands>& whole, const Visitor& visit,  // NOLINT(*-recursion)
                    int64_t most = most_walk_elements) {
  const int64_t elements = whole.loops.elements();
  if (elements == 0) return;
  if (elements <= most) return visit(whole);
  int level = whole.loops.depth - 1;
  while (whole.loops.loop[level].size == 1) --level;
  const int64_t size = whole.loops.loop[level].size;
  const int64_t step = std::max<int64_t>(most / (elements / size), 1);
  for (int64_t begin = 0; begin < size; begin += step) {
    for_each_slice(whole.narrowed(level, begin, std::min(begin + step, size)), visit, most);
  }
}

// Divides by multiplying with a rounded-up reciprocal (Granlund and Montgomery), since a GPU has no
// instruction for it. Exact for numbers below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t divisor)
      : divisor_(divisor),
        shift_(static_cast<uint32_t>(std::bit_width(divisor - 1))),
        multiplier_(static_cast<uint32_t>(ceil_div(uint64_t{1} << (31 + shift_), divisor))) {}

  // Leaves the quotient in `number`, and returns the remainder.
  TREADLE_HOST_DEVICE uint32_t divide(uint32_t& number) const {
    const uint32_t doubled = 2 * number;
    const uint32_t quotient =
        static_cast<uint32_t>(uint64_t{doubled} * multiplier_ >> 32) >> shift_;
    const uint32_t remainder = number - quotient * divisor_;
    number = quotient;
    return remainder;
  }

 private:
  uint32_t divisor_ = 0;
  uint32_t shift_ = 0;
  uint32_t multiplier_ = 0;
};

// Numbers the packs of `width` columns, row after row.
template <size_t operands>
class Walk {
 public:
  Walk() = default;

  // For the loops of a slice from `for_each_slice`. `width` divides the number of columns.
  Walk(Loops<operands> loops, int width)
      : packs_(static_cast<uint32_t>(loops.elements() / width)), inner_depth_(loops.depth - 1) {
    loops.loop[0].size /= width;
    for (int64_t& stride : loops.loop[0].stride) stride *= width;
    for (int level = 0; level < inner_depth_; ++level) {
      const auto& [size, stride] = loops.loop[level];
      inner_[level] = {Divisor(static_cast<uint32_t>(size)), stride};
    }
    outermost_stride_ = loops.loop[inner_depth_].stride;
  }

  TREADLE_HOST_DEVICE uint32_t packs() const { return packs_; }

  // How many packs come before this one in its row.
  TREADLE_HOST_DEVICE uint32_t place_in_row(uint32_t pack) const {
    return inner_depth_ > 0 ? inner_[0].size.divide(pack) : pack;
  }

  // Where each of `count` packs starts, the first being `pack` and the others `step` apart.
  template <uint32_t count>
  TREADLE_HOST_DEVICE auto locate(uint32_t pack, uint32_t step) const {
    std::array<uint32_t, count> rest{};
    std::array<Offsets<operands>, count> offsets{};
    for (uint32_t at = 0; at < count; ++at) rest[at] = pack + at * step;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int level = 0; level < inner_depth_; ++level) {
      const Level& inner = inner_[level];
      for (uint32_t at = 0; at < count; ++at) {
        advance(offsets[at], inner.size.divide(rest[at]), inner.stride);
      }
    }
    for (uint32_t at = 0; at < count; ++at) advance(offsets[at], rest[at], outermost_stride_);
    return offsets;
  }

 private:
  struct Level {
    Divisor size;
    Offsets<operands> stride{};
  };

  TREADLE_HOST_DEVICE static void advance(Offsets<operands>& offsets, uint32_t steps,
                                          const Offsets<operands>& stride) {
    for (size_t operand = 0; operand < operands; ++operand) {
      offsets[operand] += steps * stride[operand];
    }
  }

  uint32_t packs_ = 0;
  int inner_depth_ = 0;  // the outermost loop needs no division
  Offsets<operands> outermost_stride_{};
  std::array<Level, max_rank - 1> inner_{};
};

inline constexpr int widest_access = 16;  // bytes

inline bool is_aligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % widest_access == 0;
}

// Whether each row of an operand starts where the widest access may.
template <size_t operands>
bool has_aligned_rows(const Loops<operands>& loops, int operand, const void* data, DType dtype) {
  return is_aligned(data) && loops.has_rows_aligned(operand, widest_access / size_of(dtype));
}

}  // namespace treadle::cuda
