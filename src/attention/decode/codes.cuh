// Turns a cache's bytes in shared memory into the tensor cores' operands, and rotates what meets
// them.
//
// ldmatrix deals out 16-bit units, whatever they hold. A lane's word of a quantized row therefore
// has four or eight channels, which unpack most cheaply in an order of their own. Neither product
// minds: the queries are read in that order, and the output is written in it.
#pragma once

#include <array>
#include <cstdint>

#include "attention/decode/plan.h"
#include "core/butterfly.h"
#include "cuda/fragment.cuh"
#include "cuda/instructions.cuh"

namespace treadle::attention::decode {

// A lane holds this many of a group's channels in each of its rows.
inline constexpr int held_of_group = cache_group / cuda::quad_size;

// The channel of the `index`th value that lane `own` of a quad holds of a group in a row. Each
// order only permutes a channel's five low bits.
__device__ __forceinline__ int channel_of(Encoding encoding, int own, int index) {
  const int pairs = 16 / bits_of(encoding);  // in a word
  const int pair = index / 2;
  const int in_word = pair & (pairs - 1);
  return 8 * (pair - in_word) + pairs * (2 * own + index % 2) + in_word;
}

// Applies the cache's Hadamard rotation to each group. It reads the same in every order, since
// popcount(i & j) does.
template <int columns>
__device__ __forceinline__ void rotate(cuda::Sums<columns>& sums) {
  constexpr float norm = 0.17677669529663688F;  // 1 / sqrt(32)
#pragma unroll
  for (int row = 0; row < cuda::rows_per_lane; ++row) {
#pragma unroll
    for (int first = 0; first < sums.per_row; first += held_of_group) {
      std::array<float, held_of_group> group;
#pragma unroll
      for (int i = 0; i < held_of_group; ++i) group[i] = sums(row, first + i) * norm;
      butterflies<1>(group);
      butterflies<2>(group);
      butterflies<4>(group);
#pragma unroll
      for (int i = 0; i < held_of_group; ++i) {
#pragma unroll
        for (int bit = 1; bit < cuda::quad_size; bit *= 2) {
          const float sign = (threadIdx.x & bit) != 0 ? -1 : 1;
          group[i] = fmaf(group[i], sign, __shfl_xor_sync(cuda::all_lanes, group[i], bit));
        }
        sums(row, first + i) = group[i];
      }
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

// A tile of keys or values in shared memory, and its rows' scales.
template <int head_dim, Encoding encoding>
struct CodedTile {
  static constexpr int bits = bits_of(encoding);
  static constexpr int row_bytes = head_dim * bits / 8;
  static constexpr int row_chunks = row_bytes / 16;
  static constexpr int scale_bytes = 2 * head_dim / cache_group;  // of a row

  // What `read` gives at once: two groups, whose scales share a word.
  static constexpr int span = 2 * cache_group;
  static constexpr int span_pairs = span / 8;
  using Span = uint32_t[2][span_pairs];

  // The chunks are permuted so that those of eight rows touch every bank once.
  __device__ __forceinline__ static uint32_t offset(uint32_t row, uint32_t chunk) {
    const uint32_t turn = row_chunks >= 8 ? row % 8 : row * row_chunks / 8 % row_chunks;
    return row * row_bytes + (chunk ^ turn) * 16;
  }

  // Reads one span of 16 rows, as two halves of eight. A lane gets two channels of one row in each
  // pair, or if `transposed` one channel of two rows.
  template <bool transposed>
  __device__ __forceinline__ void read(Span& pairs, int first_row, int span_index) const {
    constexpr int per_word = 16 / bits;
    constexpr int span_chunks = span_pairs / per_word;
    const uint32_t own = offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < span_chunks; chunk += 2) {
      uint32_t words[4];
      cuda::load_matrices<transposed>(words, cuda::shared_address(rows) + first_row * row_bytes +
                                                 (own ^ (span_index * span_chunks + chunk) * 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int index = 0; index < per_word; ++index) {
          const int pair = (chunk + i % 2) * per_word + index;
          if constexpr (per_word == 1) {
            pairs[i / 2][pair] = words[i];
          } else {
            const __half2 scale =
                scales_of<transposed>(first_row + i / 2 * 8, span_index, 2 * pair / span_pairs);
            const __half2 values = __hmul2(codes_of<encoding>(words[i], index), scale);
            pairs[i / 2][pair] = reinterpret_cast<const uint32_t&>(values);
          }
        }
      }
    }
  }

  // For a lane's pair from eight rows, in a span's group 0 or 1.
  template <bool transposed>
  __device__ __forceinline__ __half2 scales_of(int first_row, int span_index, int group) const {
    const auto of_row = [&](int row) {
      return reinterpret_cast<const __half2*>(scales + (first_row + row) * scale_bytes)[span_index];
    };
    const __half2 low = of_row(transposed ? lane % 4 * 2 : lane / 4);
    const __half2 high = transposed ? of_row(lane % 4 * 2 + 1) : low;
    return group == 0 ? __lows2half2(low, high) : __highs2half2(low, high);
  }

  const unsigned char* rows;
  const unsigned char* scales;
  unsigned lane;
};

// The main loop is compiled for each encoding that keys and values may share, and once more for any
// pair. `with` calls `visit.template operator()<encoding>()` for one side.
template <Encoding known>
struct Both {
  template <class Visitor>
  __device__ __forceinline__ static void with(const Side& /*side*/, const Visitor& visit) {
    visit.template operator()<known>();
  }

  static constexpr bool may_have_scales = bits_of(known) < 16;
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

  static constexpr bool may_have_scales = true;
};

}  // namespace treadle::attention::decode
