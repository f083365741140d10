// The kernel that follows a decoding kernel. It merges the parts, fills the rows that belong to no
// sequence, and flags bad lengths.
#pragma once

#include "attention/decode/row_sum.cuh"

namespace treadle::attention::decode {

// Rows of `out` and `lse`, shared among `team` blocks, of which this is `member`.
template <int head_dim>
__device__ __forceinline__ void fill_padding(const Arguments& arguments, int batch, int first,
                                             int count, int member, int team) {
  const int heads = arguments.problem().heads;
#pragma unroll 1
  for (int row = member; row < count; row += team) {
#pragma unroll 1
    for (int head = threadIdx.x / cuda::warp_size; head < heads; head += warps) {
      RowSum<head_dim>(arguments).store_result(batch, first + row, head, -INFINITY);
    }
  }
}

template <int head_dim>
__device__ __forceinline__ void finish_batch(const Arguments& arguments) {
  const Problem& problem = arguments.problem();
  if (!problem.has_lengths()) return;
#pragma unroll 1
  for (int batch = blockIdx.x; batch < problem.batch; batch += gridDim.x) {
    const Sequence sequence = problem.sequence(batch);
    if (sequence.fault != Fault::none) *arguments.fault = sequence.fault;
    fill_padding<head_dim>(arguments, batch, sequence.queries.first + sequence.queries.count,
                           sequence.padding, blockIdx.y, gridDim.y);
  }
  if (!problem.packed) return;
#pragma unroll 1
  for (int end = 0; end < 2; ++end) {
    const Rows rows = problem.unclaimed_rows(end == 0);
    fill_padding<head_dim>(arguments, 0, rows.first, rows.count,
                           blockIdx.x * gridDim.y + blockIdx.y, gridDim.x * gridDim.y);
  }
}

// A column of blocks takes a seam, a block some of its rows, and a warp some of a row's parts.
template <int head_dim>
__global__ void __launch_bounds__(threads)
    merge_kernel(const __grid_constant__ Arguments arguments) {
#if __CUDA_ARCH__ >= 800
  __shared__ __align__(16) float shares[warps][Shape{head_dim}.result_pitch()];
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();

  const Division& division = arguments.division;
  const Problem& problem = arguments.problem();
  Seam seam;
  if (!division.has_fixed_cuts()) {
    seam = arguments.parts.seams[blockIdx.x];
  } else if (const int batch = blockIdx.x / problem.kv_heads; batch < problem.batch) {
    seam = division.fixed_seam(problem.sequence(batch), batch, blockIdx.x % problem.kv_heads);
  }

  const int warp = threadIdx.x / cuda::warp_size;
  const int width = problem.value_dim;
#pragma unroll 1
  for (int row = blockIdx.y; seam.parts > 1 && row < seam.rows.count; row += gridDim.y) {
    RowSum<head_dim> share(arguments);
#pragma unroll 4
    for (int part = warp; part < seam.parts; part += warps) {
      const int64_t index = seam.first + int64_t{part} * seam.rows.count + row;
      share.add(arguments.parts.rows + index * Parts::pitch(width), width);
    }
    share.store_part(shares[warp], width);
    __syncthreads();
    if (warp == 0) {
#pragma unroll
      for (int other = 1; other < warps; ++other) share.add(shares[other], width);
      share.store_result(seam.rows, row);
    }
    __syncthreads();
  }
  finish_batch<head_dim>(arguments);
#endif
}

}  // namespace treadle::attention::decode
