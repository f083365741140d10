// A warp's product of its columns of Z with a few rotated rows, one run of the depth at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/fragment.cuh"
#include "cuda/instructions.cuh"
#include "cuda/pack.cuh"
#include "cuda/streaming.cuh"
#include "quantized/trellis/plan.h"
#include "quantized/trellis/rotate.cuh"
#include "quantized/trellis/terms.cuh"

namespace treadle::quantized::trellis {

// A stage is two tiles deep, and a ring of them holds one run.
inline constexpr int stage_depth = 2;
inline constexpr int stage_tiles = stage_depth * warp_tiles;
inline constexpr int stages = run_tiles / stage_depth;

// The warp's tiles on their way through shared memory. No other warp touches them.
template <int pitch>
class Ring {
 public:
  static constexpr int bytes = stages * stage_tiles * pitch;

  __device__ __forceinline__ Ring(std::byte* tiles, const Weight& weight, int first_run,
                                  int first_column)
      : tiles_(tiles), stride_(stage_depth * weight.row_bytes) {
    const int tile = static_cast<int>(threadIdx.x % cuda::warp_size / tile_lanes);
    const int chunk = static_cast<int>(threadIdx.x % tile_lanes);
    source_ = reinterpret_cast<const std::byte*>(
                  weight.tile(first_run * run_tiles + tile / warp_tiles,
                              first_column / exl3::tile_side + tile % warp_tiles)) +
              chunk * chunk_bytes;
    // ptxas 13 encodes a copy wrongly if it has both a cache policy and a uniform offset.
    target_ = opaque(cuda::shared_address(tiles) + tile * pitch + chunk * chunk_bytes);
    chunks_left_ = pitch == FourBits::pitch ? four_bits : weight.half_bits - chunk;
  }

  // Starts to load all but the last stage of the first run.
  __device__ __forceinline__ void fill() {
#pragma unroll
    for (int stage = 0; stage < stages - 1; ++stage) start(stage, false);
  }

  // Waits for a stage, and refills the one before it.
  __device__ __forceinline__ const std::byte* take(int stage, bool is_last_run) {
    cuda::wait_for_copy_groups<stages - 2>();
    __syncwarp();
    start((stage + stages - 1) % stages, stage > 0 && is_last_run);
    return tiles_ + stage * stage_tiles * pitch;
  }

 private:
  static constexpr int tile_lanes = cuda::warp_size / stage_tiles;

  __device__ __forceinline__ void start(int stage, bool absent) {
#pragma unroll
    for (int chunk = 0; chunk < pitch / chunk_bytes; chunk += tile_lanes) {
      cuda::start_chunk_copy<cuda::streaming>(
          target_ + stage * stage_tiles * pitch + chunk * chunk_bytes,
          source_ + chunk * chunk_bytes, absent | (chunk >= chunks_left_));
    }
    cuda::close_copy_group();
    source_ += stride_;
  }

  const std::byte* tiles_;
  int64_t stride_;
  const std::byte* source_;
  uint32_t target_;
  int chunks_left_;  // in its tile, from the lane's first on
};

// Z^T is the tensor cores' left side, with both terms of each value next to each other along the
// depth. The right side has every input twice, and the instruction that repeats it also brings it
// to the largest scale of its row's runs.
template <class Book, class Rate, int groups>
class Warp {
 public:
  static constexpr int rows = groups * group_rows;

  // `rotated` is [runs][rows]. Rows that were never written spoil only their own sums.
  __device__ __forceinline__ Warp(const Weight& weight, const RotatedRun* rotated, int runs)
      : rate_(weight.half_bits, static_cast<int>(threadIdx.x % cuda::warp_size)),
        codebook_(weight.codebook) {
    codebook_.multiplier = opaque(codebook_.multiplier);  // or it is fetched for every product
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      scales_[group] = over_runs(rotated, runs, group, &RotatedRun::scale,
                                 [](float a, float b) { return fmaxf(a, b); });
    }
  }

  __device__ __forceinline__ void add_run(Ring<Rate::pitch>& ring, const RotatedRun* run,
                                          bool is_last) {
    __half2 factors[groups];
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const float scale = run[cuda::fragment_row(group)].scale;
      factors[group] = __float2half2_rn(scale * inverse_of_power(scales_[group]));
    }
#pragma unroll
    for (int stage = 0; stage < stages; ++stage) {
      const std::byte* const tiles = ring.take(stage, is_last);
      Inputs inputs[groups];
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const auto* const row = reinterpret_cast<const Inputs*>(&run[cuda::fragment_row(group)]);
        inputs[group] = row[stage * cuda::quad_size + cuda::lane_in_quad()];
      }
#pragma unroll
      for (int tile = 0; tile < stage_tiles; ++tile) {
        const Terms terms = read_terms<Book>(rate_, codebook_, tiles + tile * Rate::pitch);
#pragma unroll
        for (int i = 0; i < 2 * groups; ++i) {
          multiply(sums_[i / 2][tile % warp_tiles], &terms[i % 2 * 2],
                   inputs[i / 2].words[tile / warp_tiles * 2 + i % 2], factors[i / 2]);
        }
      }
    }
  }

  // Writes `count` rows. `target` is the warp's first row and column.
  __device__ __forceinline__ void store(const RotatedRun* rotated, int runs, float* target,
                                        int row_stride, int count) const {
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const float offsets = Book::rest == 0 ? 0
                                            : over_runs(rotated, runs, group, &RotatedRun::offset,
                                                        [](float a, float b) { return a + b; });
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        // A row's inputs were one quad's, and its sums are spread over all.
        const int quad = 2 * cuda::lane_in_quad() + odd;
        const auto from_quad = [&](float value) {
          return __shfl_sync(cuda::all_lanes, value, quad * cuda::quad_size);
        };
        const float scale = from_quad(scales_[group]);
        const float offset = Book::rest == 0 ? 0 : from_quad(offsets);
        const int row = group * group_rows + quad;
        float* const own = target + (row * row_stride + cuda::fragment_row(0));
#pragma unroll
        for (int eight = 0; eight < 2 * warp_tiles; ++eight) {
          const float sum = sums_[group][eight / 2][eight % 2 * 2 + odd] * Book::step;
          if (row < count) own[8 * eight] = sum * scale + offset;
        }
      }
    }
  }

 private:
  using Inputs = cuda::Pack<cuda::Float16, stage_depth * exl3::tile_side / cuda::quad_size>;

  // Combines a field of the runs of the quad's row, starting from 0.
  template <class Combine>
  __device__ __forceinline__ static float over_runs(const RotatedRun* rotated, int runs, int group,
                                                    float RotatedRun::*field, Combine combine) {
    float value = 0;
#pragma unroll 1
    for (int run = cuda::lane_in_quad(); run < runs; run += cuda::quad_size) {
      value = combine(value, rotated[run * rows + cuda::fragment_row(group)].*field);
    }
    return cuda::reduce_quad(value, combine);
  }

  // Two values meet a pair of inputs, and so do those four states later, eight columns further on.
  __device__ __forceinline__ static void multiply(float* sums, const uint32_t* terms, uint32_t pair,
                                                  __half2 factor) {
    const uint32_t left[] = {terms[0], terms[4], terms[1], terms[5]};
    const uint32_t right[] = {as_word(__hmul2(__low2half2(as_pair(pair)), factor)),
                              as_word(__hmul2(__high2half2(as_pair(pair)), factor))};
    cuda::multiply_add<cuda::Float16>(sums, left, right);
  }

  Rate rate_;
  exl3::Codebook codebook_;
  float scales_[groups];
  float sums_[groups][warp_tiles][4] = {};
};

}  // namespace treadle::quantized::trellis
