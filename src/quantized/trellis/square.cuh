// A block's expansion of one 128 x 128 square of Z into B Z^T B.
//
// The stages of the two transforms commute, so they are done in two alike passes. In each, a warp
// has eight tiles: the tensor cores transform one side of every tile, and butterflies join them.
//
//   pass   a warp has          within tiles   between tiles
//   1      a row of tiles      inputs         outputs
//   2      a column of tiles   outputs        inputs
//
// The sums of a product lie as the B operands of their transpose do, so in between each lane only
// hands its words to the same lane of another warp.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/butterfly.h"
#include "cuda/fragment.cuh"
#include "cuda/swizzle.h"
#include "quantized/problem.h"
#include "quantized/trellis/terms.cuh"

namespace treadle::quantized::trellis {

// The B operands of eight columns of each of a warp's tiles, as a sum of `parts` float16 numbers.
template <int parts>
using Operands = uint2[parts][run_tiles];

// Their transforms. Value 4 t + i is the lane's sum i of tile t.
using Transformed = std::array<float, 4 * run_tiles>;

// Copies a row of eight tiles to shared memory, four lanes to a tile.
__device__ __forceinline__ void load_tiles(const Weight& weight, int64_t tile_row,
                                           int64_t first_tile, std::byte* tiles) {
  const int tile = cuda::fragment_row(0);
  const uint16_t* const source = weight.tile(tile_row, first_tile + tile);
  auto* const target = reinterpret_cast<uint16_t*>(tiles + tile * AnyRate::pitch);
  if (reinterpret_cast<uintptr_t>(weight.row(tile_row)) % chunk_bytes == 0) {
#pragma unroll
    for (int first = 0; first < AnyRate::pitch / chunk_bytes; first += cuda::quad_size) {
      const int chunk = first + cuda::lane_in_quad();
      const int at = chunk * cuda::chunk_columns;
      cuda::start_chunk_copy(cuda::shared_address(target + at), source + at,
                             chunk >= weight.half_bits);
    }
    cuda::wait_for_own_copies();
  } else {
#pragma unroll 1
    for (int at = cuda::lane_in_quad(); 2 * at < exl3::tile_bytes(weight.half_bits);
         at += cuda::quad_size) {
      target[at] = source[at];
    }
  }
  __syncwarp();
}

template <class Book>
__device__ __forceinline__ void decode_with(const Weight& weight, const std::byte* tiles,
                                            Operands<1> (&halves)[2]) {
  const AnyRate rate(weight.half_bits, static_cast<int>(threadIdx.x % cuda::warp_size));
#pragma unroll
  for (int tile = 0; tile < run_tiles; ++tile) {
    const Terms terms = read_terms<Book>(rate, weight.codebook, tiles + tile * AnyRate::pitch);
    const auto pair = [&](int i) {
      return as_word(Book::rounded_pair(as_pair(terms[i]), as_pair(terms[i + 1])));
    };
    halves[0][0][tile] = {pair(0), pair(2)};
    halves[1][0][tile] = {pair(4), pair(6)};
  }
}

// The left and the right halves of the tiles, each value exactly that of `exl3::decode`.
__device__ __forceinline__ void decode_tiles(const Weight& weight, const std::byte* tiles,
                                             Operands<1> (&halves)[2]) {
  if (weight.codebook.sums_bytes()) {
    decode_with<ByteSum>(weight, tiles, halves);
  } else {
    decode_with<Halves>(weight, tiles, halves);
  }
}

// H_16 = [H_8, H_8; H_8, -H_8] and its negative, as A operands.
struct Hadamard16 {
  __device__ __forceinline__ Hadamard16() {
    constexpr uint32_t ones = 0x3c003c00;
    constexpr uint32_t signs = 0x80008000;
    const unsigned row = cuda::fragment_row(0);
    const bool is_odd = __popc(row & 2 * cuda::lane_in_quad()) % 2 == 1;
    const uint32_t h8 = ones ^ (is_odd ? signs : 0) ^ row << 31;  // two neighbours in a row
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Words that are known to be equal would share a register, and be copied for each product.
      plus[i] = opaque((i < 3 ? h8 : h8 ^ signs) + i) - i;
      minus[i] = plus[i] ^ signs;
    }
  }

  uint32_t plus[4];
  uint32_t minus[4];
};

// One pass, without the norm. The tensor cores also do the first stage between tiles.
template <int parts>
__device__ __forceinline__ Transformed transform(const Hadamard16& h16,
                                                 const Operands<parts>& operands) {
  Transformed sums{};
  const auto add = [&](int to, const uint32_t* matrix, int from) {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      const uint32_t right[] = {operands[part][from].x, operands[part][from].y};
      cuda::multiply_add<cuda::Float16>(&sums[4 * to], matrix, right);
    }
  };
#pragma unroll
  for (int tile = 0; tile < run_tiles; tile += 2) {
    add(tile, h16.plus, tile);
#pragma unroll
    for (int i = 4 * tile; i < 4 * tile + 4; ++i) sums[i + 4] = sums[i];
    add(tile + 1, h16.minus, tile + 1);
    add(tile, h16.plus, tile + 1);
  }
  butterflies<8>(sums);
  butterflies<16>(sums);
  return sums;
}

// The square in shared memory. Between the passes a value is rounded to float16, or with two
// `parts` keeps 22 bits.
template <int parts>
class alignas(chunk_bytes) Square {
 public:
  // Room for a warp's tiles, until its first pass.
  __device__ __forceinline__ std::byte* room_of(int warp) {
    return reinterpret_cast<std::byte*>(words_[2 * warp]);
  }

  __device__ __forceinline__ void transform_row(const Weight& weight, int warp) {
    Operands<1> halves[2];
    decode_tiles(weight, room_of(warp), halves);
    __syncwarp();
    const Hadamard16 h16;
#pragma unroll 1  // or ptxas interleaves the halves, and spills
    for (int half = 0; half < 2; ++half) {
      Transformed sums = transform(h16, halves[0]);
#pragma unroll
      for (int tile = 0; tile < run_tiles; ++tile) halves[0][0][tile] = halves[1][0][tile];
#pragma unroll
      for (int i = 0; i < parts * 2 * run_tiles; ++i) {
        const int pair = i % (2 * run_tiles);
        own_word(2 * warp + pair % 2, i / (2 * run_tiles), pair / 2, half) =
            take_pair(&sums[2 * pair]);
      }
    }
    __syncthreads();
  }

  // The second pass leaves its results where it found its operands, for this warp to read.
  // `words_of(input, half, first, second)` turns the sums of two neighbouring inputs, for the
  // lane's output in that half of the tile, into an array of `parts` words.
  template <class WordsOf>
  __device__ __forceinline__ void transform_column(int warp, const WordsOf& words_of) {
    const Hadamard16 h16;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Operands<parts> operands;
#pragma unroll
      for (int i = 0; i < parts * run_tiles; ++i) {
        const int eight = i % run_tiles * 2 + side;
        operands[i / run_tiles][i % run_tiles] = {own_word(eight, i / run_tiles, warp, 0),
                                                  own_word(eight, i / run_tiles, warp, 1)};
      }
      const Transformed sums = transform(h16, operands);
      std::array<uint32_t, parts> results[2 * run_tiles];
#pragma unroll
      for (int i = 0; i < 2 * run_tiles; ++i) {
        const int input = 8 * (i / 2 * 2 + side) + 2 * cuda::lane_in_quad();
        results[i] = words_of(input, i % 2, sums[2 * i], sums[2 * i + 1]);
      }
#pragma unroll
      for (int i = 0; i < parts * 2 * run_tiles; ++i) {
        const int pair = i / parts;
        own_word(pair / 2 * 2 + side, i % parts, warp, pair % 2) = results[pair][i % parts];
      }
    }
    __syncwarp();
  }

  // The four words of one of the warp's 16 outputs and of eight inputs.
  __device__ __forceinline__ const uint32_t* results(int warp, unsigned output, unsigned eight,
                                                     unsigned part) const {
    return &words_[eight][part][warp][output / 8][place(eight, output % 8 * cuda::quad_size)];
  }

 private:
  // One output's results for 64 inputs touch every bank once.
  __device__ __forceinline__ static unsigned place(unsigned eight, unsigned lane) {
    return lane ^ eight % 8 * cuda::quad_size;
  }

  __device__ __forceinline__ uint32_t& own_word(int eight, int part, int tile, int half) {
    return words_[eight][part][tile][half][place(eight, threadIdx.x % cuda::warp_size)];
  }

  // Rounds two values, and leaves what remains of them.
  __device__ __forceinline__ static uint32_t take_pair(float* values) {
    const uint32_t pair = cuda::pack_pair<cuda::Float16>(values[0], values[1]);
    const float2 taken = cuda::unpack_pair<cuda::Float16>(pair);
    values[0] -= taken.x;
    values[1] -= taken.y;
    return pair;
  }

  // By eight inputs, part, column of tiles, half of its outputs, and lane.
  uint32_t words_[2 * run_tiles][parts][run_tiles][2][cuda::warp_size];
};

}  // namespace treadle::quantized::trellis
