// A block that walks its stretch of the steps, one segment after another.
#pragma once

#include <cub/block/block_scan.cuh>

#include "attention/decode/loader.cuh"
#include "attention/decode/row_sum.cuh"
#include "attention/decode/strip.cuh"

namespace treadle::attention::decode {

// What thread 0 works out for all.
struct Agenda {
  Stretch stretch;
  Segment segment;
  Seam seam;
  bool has_segment;
};

// Every block adds up all sequences' steps, which is quicker than a kernel to do it once.
__device__ __forceinline__ void find_stretch(const Division& division, Stretch& found) {
  using Scan = cub::BlockScan<int64_t, threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_memory;
  const int sequences = division.problem().batch;
  const int share = ceil_div(sequences, threads);
  const int first = min(static_cast<int>(threadIdx.x) * share, sequences);
  int64_t own = 0;
#pragma unroll 1
  for (int batch = first; batch < min(first + share, sequences); ++batch) {
    own += division.steps_of(batch);
  }
  int64_t before = 0;
  int64_t total = 0;
  Scan(scan_memory).ExclusiveSum(own, before, total);

  Stretch stretch = Stretch::of(division.crew(), blockIdx.x, total);
  stretch.batch = first;
  stretch.batch_begin = before;
  if (stretch.at < total ? before <= stretch.at && stretch.at < before + own : threadIdx.x == 0) {
    found = stretch;
  }
  __syncthreads();
}

// The warps share out the segment's strips of rows. With fewer strips than warps, those that have
// the same strip share out the keys of each tile, and their results are added up at the end.
template <int head_dim>
__device__ __forceinline__ void attend(const Arguments& arguments, const Segment& segment,
                                       unsigned char* memory) {
  constexpr Shape shape{head_dim};
  const int key_begin = cuda::uniform(segment.key_begin);
  const int key_end = cuda::uniform(segment.key_end);
  Loader<head_dim> loader(arguments, segment, memory);
#pragma unroll 1
  for (int stage = 0; stage < stages - 1; ++stage) loader.template start<AnyPair>(stage);

  const int rows = cuda::uniform(segment.rows.count);
  const int strips = rows <= 2 * cuda::fragment_rows ? ceil_div(rows, cuda::fragment_rows) : warps;
  const int warp = cuda::uniform(threadIdx.x / cuda::warp_size);
  const int first_row = (warp & (strips - 1)) * cuda::fragment_rows;
  const int first_key = first_row < rows ? warp / strips * step_keys : shape.key_rows();
  const int key_stride = warps / strips * step_keys;
  Strip<head_dim> strip(arguments, segment, first_row);

  const auto walk = [&]<class Codes>() {
    int stage = 0;
#pragma unroll 1
    for (int key = key_begin; key < key_end; key += shape.key_rows()) {
      cuda::wait_for_copy_groups<stages - 2>();
      __syncthreads();
      loader.template start<Codes>(stage == 0 ? stages - 1 : stage - 1);
      const int end = min(key_end - key, shape.key_rows());
#pragma unroll 1
      for (int row = first_key; row < end; row += key_stride) {
        strip.template step<Codes>(memory + stage * arguments.plan.stage_bytes, row, key + row);
      }
      stage = stage == stages - 1 ? 0 : stage + 1;
    }
  };
  const auto& [keys, values] = arguments.plan.sides;
  if (keys.encoding == values.encoding) {
    AnyPair::with(keys, [&]<Encoding encoding>() { walk.template operator()<Both<encoding>>(); });
  } else {
    walk.template operator()<AnyPair>();
  }

  // The results take the ring's place.
  float* const results = reinterpret_cast<float*>(memory);
  __syncthreads();
  strip.store(results + warp * cuda::fragment_rows * shape.result_pitch());
  __syncthreads();

  const int width = arguments.problem().value_dim;
#pragma unroll 1
  for (int row = RowSum<head_dim>::index(); row < rows; row += RowSum<head_dim>::per_block) {
    RowSum<head_dim> sum(arguments);
    sum.template add<warps>(results + row * shape.result_pitch(),
                            strips * cuda::fragment_rows * shape.result_pitch(), warps / strips,
                            head_dim);
    if (segment.part < 0) {
      sum.store_result(segment.rows, row);
    } else {
      sum.store_part(arguments.parts.rows + (segment.part + row) * Parts::pitch(width), width);
    }
  }
}

template <int head_dim>
__global__ void __launch_bounds__(threads, Shape{head_dim}.most_blocks_per_sm())
    decode_kernel(const __grid_constant__ Arguments arguments) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(1024) unsigned char memory[];
  __shared__ cub::Uninitialized<Agenda> agenda_memory;
  Agenda& agenda = agenda_memory.Alias();
  cuda::allow_next_kernel();

  // Without lengths to read, a block can plan and prefetch while the kernel before it still runs.
  bool is_early = !arguments.problem().has_lengths();
  if (!is_early) cuda::wait_for_previous_kernel();
  if (threadIdx.x == 0) agenda.seam = {};
  find_stretch(arguments.division, agenda.stretch);
  for (;; is_early = false) {
    if (threadIdx.x == 0) {
      agenda.has_segment = agenda.stretch.next(arguments.division, agenda.segment, agenda.seam);
    }
    __syncthreads();
    const bool has_segment = cuda::uniform(agenda.has_segment) != 0;
    if (is_early && has_segment) Loader<head_dim>::prefetch(arguments.plan, agenda.segment);
    cuda::wait_for_previous_kernel();
    if (!has_segment) break;
    attend<head_dim>(arguments, agenda.segment, memory);
    __syncthreads();
  }
  if (threadIdx.x == 0) arguments.parts.seams[blockIdx.x] = agenda.seam;
#endif
}

}  // namespace treadle::attention::decode
