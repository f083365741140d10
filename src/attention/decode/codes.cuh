// Turns a cache's bytes in shared memory into the tensor cores' operands, and rotates what meets
// them.
//
// ldmatrix deals out 16-bit units, whatever they hold. A lane's word of a quantized row therefore
// has four or eight channels, which unpack most cheaply in an order of their own. Neither product
// minds: the queries are read in that order, and the output is written in it.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "attention/decode/plan.h"
#include "core/butterfly.h"
#include "cuda/mma.cuh"
#include "cuda/streaming.cuh"

namespace treadle::attention::decode {

// The words of a group's channels that a lane holds in each of its rows, as an operand.
inline constexpr int group_pairs = cache_group / 8;

// Quantized operands are float16.
template <Encoding encoding>
using OperandOf = std::conditional_t<encoding == Encoding::bfloat16, cuda::BFloat16, cuda::Float16>;

// The channel that stands at `place` of a row's `eighth`th eight. Each order only permutes a
// channel's five low bits.
__device__ __forceinline__ int channel_of(Encoding encoding, int place, int eighth) {
  const int per_unit = 16 / bits_of(encoding);
  const int in_unit = eighth & (per_unit - 1);
  return 8 * (eighth - in_unit) + per_unit * place + in_unit;
}

__device__ __forceinline__ float tensor_scale(const Quantization& storage) {
  return storage && !storage.has_groups ? *storage.tensor_scale : 1;
}

// Applies the cache's Hadamard rotation to a group, of which neighbouring lanes each have `held`
// channels. It reads the same in every order, since popcount(i & j) does.
template <size_t held>
__device__ __forceinline__ void rotate_group(std::array<float, held>& values) {
#pragma unroll
  for (float& value : values) value *= rotation_norm;
  butterflies<1>(values);
  butterflies<2>(values);
  if constexpr (held > 4) butterflies<4>(values);
#pragma unroll
  for (int bit = 1; bit < cache_group / held; bit *= 2) {
    const float sign = (threadIdx.x & bit) != 0 ? -1 : 1;
#pragma unroll
    for (float& value : values) {
      value = fmaf(value, sign, __shfl_xor_sync(cuda::all_lanes, value, bit));
    }
  }
}

__device__ __forceinline__ __half2 halves(uint32_t word) {
  return reinterpret_cast<const __half2&>(word);
}

// (word & mask) ^ bits, which the compiler would make two instructions of.
__device__ __forceinline__ __half2 spliced(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return halves(word);
}

// The `index`th code of each half of a word, exactly. An integer is placed in the low bits of 1024,
// whose unit is 1.
template <Encoding encoding>
__device__ __forceinline__ __half2 codes_of(uint32_t word, int index) {
  if constexpr (encoding == Encoding::int8) {
    return __hsub2(spliced(word >> 8 * index, 0x00ff00ff, 0x64806480),
                   __float2half2_rn(1024 + 128));
  } else if constexpr (encoding == Encoding::int4) {
    word >>= index / 2 * 8;
    if (index % 2 == 0) {
      return __hsub2(spliced(word, 0x000f000f, 0x64006400), __float2half2_rn(1024 + 8));
    }
    return __hsub2(spliced(word, 0x00f000f0, 0x54005400), __float2half2_rn(64 + 8));  // unit 1 / 16
  } else {
#if __CUDA_ARCH__ >= 890
    const auto bytes = static_cast<uint16_t>(__byte_perm(word, 0, 0x3120) >> 16 * index);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(bytes));
    return halves(word);
#else
    // Moved into a float16's fields, a code is 2^8 too small. Only NaN's carries into the exponent.
    word <<= 8 * (1 - index);
    const uint32_t magnitudes = word >> 1 & 0x3f803f80;
    const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
    return __hmul2(halves((word & 0x80008000) | magnitudes | nans), __float2half2_rn(256));
#endif
  }
}

// 16 rows of a tile of keys or values in shared memory, and their scales.
template <int head_dim, Encoding encoding>
class CodedTile {
 public:
  static constexpr int row_bytes = head_dim * bits_of(encoding) / 8;
  static constexpr int row_chunks = row_bytes / 16;
  static constexpr int scale_bytes = 2 * head_dim / cache_group;  // of a row

  // What `read` gives at once: two groups, whose scales share a word.
  static constexpr int span = 2 * cache_group;
  static constexpr int span_squares = span / cuda::square_side;
  using Span = uint32_t[span_squares][4];

  // The chunks are permuted so that those of eight rows touch every bank once.
  __device__ __forceinline__ static uint32_t offset(uint32_t row, uint32_t chunk) {
    const uint32_t turn = row_chunks >= 8 ? row % 8 : row * row_chunks / 8 % row_chunks;
    return row * row_bytes + (chunk ^ turn) * 16;
  }

  __device__ CodedTile(const StageLayout& layout, int side, uint32_t stage, int first_row,
                       unsigned lane)
      : codes_(stage + layout.codes[side] + first_row * row_bytes),
        scales_(stage + layout.scales[side] + first_row * scale_bytes),
        lane_(lane) {}

  // In each word a lane gets two channels of one row, or if `transposed` one channel of two rows.
  template <bool transposed, cuda::Quarters order>
  __device__ __forceinline__ void read(Span& squares, int span_index) const {
    constexpr bool is_down = order == cuda::Quarters::down_first;
    constexpr int per_unit = 16 / bits_of(encoding);
    constexpr int span_chunks = span / 8 / per_unit;
    __half2 scales[2][2];  // of each eight rows, and each group
    if constexpr (per_unit > 1) read_scales<transposed>(scales, span_index);

    const uint32_t odd = lane_ / 8 % 2;
    const uint32_t late = lane_ / 16;
    const uint32_t own = offset(lane_ % 8 + 8 * (is_down ? odd : late), is_down ? late : odd);
#pragma unroll
    for (int chunk = 0; chunk < span_chunks; chunk += 2) {
      uint32_t words[4];
      const int in_row = 16 * (span_index * span_chunks + chunk);
      cuda::load_matrices<transposed>(words, codes_ + (own ^ in_row % 128) + in_row / 128 * 128);
#pragma unroll
      for (int i = 0; i < 4 * per_unit; ++i) {
        const int half = is_down ? i % 2 : i / 2 % 2;
        const int eighth = (chunk + (is_down ? i / 2 % 2 : i % 2)) * per_unit + i / 4;
        uint32_t& pair =
            squares[eighth / 2][is_down ? eighth % 2 * 2 + half : half * 2 + eighth % 2];
        pair = words[i % 4];
        if constexpr (per_unit > 1) {
          const __half2 values =
              __hmul2(codes_of<encoding>(pair, i / 4), scales[half][eighth / group_pairs]);
          pair = reinterpret_cast<const uint32_t&>(values);
        }
      }
    }
  }

 private:
  template <bool transposed>
  __device__ __forceinline__ void read_scales(__half2 (&scales)[2][2], int span_index) const {
    const uint32_t own = scales_ + (transposed ? lane_ % 4 * 2 : lane_ / 4) * scale_bytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t address = own + 8 * half * scale_bytes + 4 * span_index;
      const uint32_t own_row = cuda::load_shared_word(address);
      if constexpr (transposed) {
        // ptxas would repeat `__lows2half2` at each use.
        const uint32_t next_row = cuda::load_shared_word(address + scale_bytes);
        scales[half][0] = halves(__byte_perm(own_row, next_row, 0x5410));
        scales[half][1] = halves(__byte_perm(own_row, next_row, 0x7632));
      } else {
        scales[half][0] = __low2half2(halves(own_row));
        scales[half][1] = __high2half2(halves(own_row));
      }
    }
  }

  uint32_t codes_;
  uint32_t scales_;
  unsigned lane_;
};

// The main loop is compiled for encodings that keys and values often share, without options, and
// once more for any pair and any options. `with` calls `visit.template operator()<encoding>()` for
// one side.
template <Encoding known, cuda::Read reading = cuda::streaming>
struct Both {
  template <class Visitor>
  __device__ __forceinline__ static void with(const Side& /*side*/, const Visitor& visit) {
    visit.template operator()<known>();
  }

  template <int head_dim>
  __device__ __forceinline__ static StageLayout layout(const Plan& /*plan*/) {
    return StageLayout::of({head_dim}, known, known);
  }

  __device__ __forceinline__ static Encoding encoding_of(const Side& /*side*/) { return known; }
  __device__ __forceinline__ static unsigned lane() { return threadIdx.x % cuda::warp_size; }

  static constexpr bool is_general = false;
  static constexpr bool may_have_scales = bits_of(known) < 16;
  static constexpr cuda::Read read = reading;
};

struct AnyPair {
  template <class Visitor>
  __device__ __forceinline__ static void with(const Side& side, const Visitor& visit) {
    using enum Encoding;
    if (side.encoding == bfloat16) return visit.template operator()<bfloat16>();
    if (side.encoding == float16) return visit.template operator()<float16>();
    if (side.encoding == int4) return visit.template operator()<int4>();
    if (side.encoding == int8) return visit.template operator()<int8>();
    visit.template operator()<fp8>();
  }

  template <int head_dim>
  __device__ __forceinline__ static const StageLayout& layout(const Plan& plan) {
    return plan.stage;
  }

  __device__ __forceinline__ static Encoding encoding_of(const Side& side) { return side.encoding; }

  // Addresses for every encoding would otherwise hold registers throughout.
  __device__ __forceinline__ static unsigned lane() { return cuda::unhoisted_lane(); }

  static constexpr bool is_general = true;
  static constexpr bool may_have_scales = true;
  static constexpr cuda::Read read = cuda::Read::again;
};

}  // namespace treadle::attention::decode
