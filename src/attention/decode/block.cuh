// A block that walks its stretch of the steps, one segment after another.
#pragma once

#include <cub/block/block_scan.cuh>

#include "attention/decode/loader.cuh"
#include "attention/decode/narrow_strip.cuh"
#include "attention/decode/row_sum.cuh"
#include "attention/decode/wide_strip.cuh"

namespace treadle::attention::decode {

// What thread 0 works out for all.
struct Agenda {
  __device__ __forceinline__ void advance(const Arguments& arguments) {
    if (const EvenCuts& even_cuts = arguments.plan.even_cuts) {
      segment = even_cuts.segment(blockIdx.x);
      has_segment = is_last = true;
    } else {
      has_segment = stretch.next(arguments.division, segment, seam);
      is_last = stretch.at >= stretch.end;
    }
  }

  Stretch stretch;
  Segment segment;
  Seam seam;
  bool has_segment;
  bool is_last;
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

// The strips' results take the place of the stages, with 16 rows for each warp.
template <int head_dim, class Strip>
__device__ __forceinline__ void share_results(Strip& strip, unsigned char* memory) {
  cuda::wait_for_own_copies();
  __syncthreads();
  strip.store(reinterpret_cast<float*>(memory) +
              threadIdx.x / cuda::warp_size * cuda::fragment_rows * Shape{head_dim}.result_pitch());
}

// Each warp takes the keys that it has copied itself, and so waits for no other.
template <int head_dim, Encoding encoding>
__device__ __forceinline__ void walk_narrow(const Arguments& arguments, const Segment& segment,
                                            unsigned char* memory) {
  constexpr Shape shape{head_dim};
  constexpr int stages = narrow_stages(encoding);
  constexpr uint32_t stage_bytes = StageLayout::of(shape, encoding, encoding).bytes;
  const uint32_t ring = cuda::uniform(cuda::shared_address(memory));
  const uint32_t ring_end = ring + stages * stage_bytes;

  Loader<head_dim, Both<encoding>> loader(arguments, segment);
  cuda::wait_for_previous_kernel();
  NarrowStrip<head_dim, encoding> strip(arguments, segment);
#pragma unroll 1
  for (uint32_t stage = ring; stage != ring_end; stage += stage_bytes) loader.start(stage);
  strip.prepare();

  const int row = cuda::uniform(threadIdx.x / cuda::warp_size * step_keys);
  const int key_end = cuda::uniform(segment.key_end);
  uint32_t stage = ring;
#pragma unroll 1
  for (int key = cuda::uniform(segment.key_begin) + row; key < key_end; key += shape.key_rows()) {
    cuda::wait_for_copy_groups<stages - 1>();
    __syncwarp();
    strip.step(stage, row, key);
    __syncwarp();
    loader.start(stage);
    stage = stage + stage_bytes == ring_end ? ring : stage + stage_bytes;
  }
  share_results<head_dim>(strip, memory);
}

// The warps share out the strips. With fewer strips than warps, those that have the same strip
// share out the keys of each tile.
template <int head_dim, class Codes>
__device__ __forceinline__ void walk_wide(const Arguments& arguments, const Segment& segment,
                                          int strips, unsigned char* memory) {
  constexpr Shape shape{head_dim};
  const uint32_t ring = cuda::uniform(cuda::shared_address(memory));
  const auto stage_at = [&](int stage) {
    return ring + stage * Codes::template layout<head_dim>(arguments.plan).bytes;
  };
  const int warp = cuda::uniform(threadIdx.x / cuda::warp_size);
  const int first_row = (warp & (strips - 1)) * cuda::fragment_rows;
  const bool has_rows = first_row < cuda::uniform(segment.rows.count);
  const int first_key = has_rows ? warp / strips * step_keys : shape.key_rows();
  const int key_stride = warps / strips * step_keys;

  Loader<head_dim, Codes> loader(arguments, segment);
  cuda::wait_for_previous_kernel();
  WideStrip<head_dim, Codes> strip(arguments, segment, first_row);
#pragma unroll 1
  for (int stage = 0; stage < wide_stages - 1; ++stage) loader.start(stage_at(stage));
  strip.prepare();

  const int key_end = cuda::uniform(segment.key_end);
  int stage = 0;
#pragma unroll 1
  for (int key = cuda::uniform(segment.key_begin); key < key_end; key += shape.key_rows()) {
    cuda::wait_for_copy_groups<wide_stages - 2>();
    __syncthreads();
    loader.start(stage_at(stage == 0 ? wide_stages - 1 : stage - 1));
    const int end = min(key_end - key, shape.key_rows());
#pragma unroll 1
    for (int row = first_key; row < end; row += key_stride) {
      strip.step(stage_at(stage), row, key + row);
    }
    stage = stage == wide_stages - 1 ? 0 : stage + 1;
  }
  share_results<head_dim>(strip, memory);
}

template <int head_dim>
__device__ __forceinline__ void walk(const Arguments& arguments, const Segment& segment, int rows,
                                     int strips, unsigned char* memory) {
  using enum Encoding;
  constexpr auto again = cuda::Read::again;  // perhaps, for other tiles of rows
  const Plan& plan = arguments.plan;
  if constexpr (Shape{head_dim}.has_narrow_strips()) {
    if (plan.is_plain && rows <= narrow_rows) {
      return AnyPair::with(plan.sides[0], [&]<Encoding encoding>() {
        walk_narrow<head_dim, encoding>(arguments, segment, memory);
      });
    }
  }
  if (plan.is_plain && plan.sides[0].encoding == bfloat16) {
    walk_wide<head_dim, Both<bfloat16, again>>(arguments, segment, strips, memory);
  } else if (plan.is_plain && plan.sides[0].encoding == float16) {
    walk_wide<head_dim, Both<float16, again>>(arguments, segment, strips, memory);
  } else {
    walk_wide<head_dim, AnyPair>(arguments, segment, strips, memory);
  }
}

template <int head_dim>
__device__ __forceinline__ void attend(const Arguments& arguments, const Segment& segment,
                                       unsigned char* memory) {
  constexpr Shape shape{head_dim};
  const int rows = cuda::uniform(segment.rows.count);
  const int strips = rows <= 2 * cuda::fragment_rows ? ceil_div(rows, cuda::fragment_rows) : warps;
  walk<head_dim>(arguments, segment, rows, strips, memory);
  __syncthreads();

  // Adds up the warps that had the same strip.
  constexpr int row_lanes = head_dim / RowSum::held;
  const int width = arguments.problem().value_dim;
#pragma unroll 1
  for (int first = 0; first < rows; first += threads / row_lanes) {
    const int row = first + threadIdx.x / row_lanes;
    RowSum sum(arguments, threadIdx.x % row_lanes * RowSum::held);
    sum.add(reinterpret_cast<const float*>(memory) + row * shape.result_pitch(),
            strips * cuda::fragment_rows * shape.result_pitch(), warps / strips, head_dim);
    sum.restore(arguments.plan.sides[1].storage);
    if (row >= rows) continue;
    if (segment.part < 0) {
      sum.store_result(sum.destination(segment.rows, row));
    } else {
      sum.store_part(arguments.parts.rows + (segment.part + row) * Parts::pitch(width), width);
    }
  }
}

template <int head_dim>
__global__ void __launch_bounds__(threads,
                                  Shape{head_dim}.most_blocks_per_sm(cuda::compiled_version))
    decode_kernel(const __grid_constant__ Arguments arguments) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(1024) unsigned char memory[];
  __shared__ cub::Uninitialized<Agenda> agenda_memory;
  Agenda& agenda = agenda_memory.Alias();
  cuda::allow_next_kernel();

  // Without lengths to read, a block sets out while the kernel before it still runs.
  const EvenCuts& even_cuts = arguments.plan.even_cuts;
  if (arguments.problem().has_lengths()) cuda::wait_for_previous_kernel();
  if (threadIdx.x == 0) agenda.seam = {};
  if (!even_cuts) find_stretch(arguments.division, agenda.stretch);
  for (;;) {
    if (threadIdx.x == 0) agenda.advance(arguments);
    __syncthreads();
    if (cuda::uniform(agenda.has_segment) == 0) break;
    if (even_cuts) prefetch(arguments.plan, agenda.segment);
    attend<head_dim>(arguments, agenda.segment, memory);
    if (cuda::uniform(agenda.is_last) != 0) break;
    __syncthreads();
  }
  cuda::wait_for_previous_kernel();
  if (threadIdx.x == 0) arguments.parts.seams[blockIdx.x] = agenda.seam;
#endif
}

}  // namespace treadle::attention::decode
