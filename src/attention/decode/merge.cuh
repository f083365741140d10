// The kernel that follows a decoding kernel. It merges the parts, fills the rows that belong to no
// sequence, and flags bad lengths.
#pragma once

#include "attention/decode/row_sum.cuh"

namespace treadle::attention::decode {

// Rows of `out` and `lse`, shared among `team` blocks, of which this is `member`.
__device__ __forceinline__ void fill_padding(const Arguments& arguments, int batch, Rows rows,
                                             int member, int team) {
  const Problem& problem = arguments.problem();
  const int lane = threadIdx.x % cuda::warp_size;
#pragma unroll 1
  for (int row = member; row < rows.count; row += team) {
#pragma unroll 1
    for (int head = threadIdx.x / cuda::warp_size; head < problem.heads; head += warps) {
#pragma unroll 1
      for (int channel = lane * RowSum::held; channel < problem.value_dim;
           channel += cuda::warp_size * RowSum::held) {
        const RowSum nothing(arguments, channel);
        nothing.store_result(nothing.destination(batch, rows.first + row, head), -INFINITY);
      }
    }
  }
}

// The last blocks go first, as they are the least likely to have a seam.
__device__ __forceinline__ void finish_batch(const Arguments& arguments) {
  const Problem& problem = arguments.problem();
  if (!problem.has_lengths()) return;
  const int block = gridDim.x - 1 - blockIdx.x;
#pragma unroll 1
  for (int batch = block; batch < problem.batch; batch += gridDim.x) {
    const Sequence sequence = problem.sequence(batch);
    if (sequence.fault != Fault::none) *arguments.fault = sequence.fault;
    fill_padding(arguments, batch,
                 {sequence.queries.first + sequence.queries.count, sequence.padding}, 0, 1);
  }
  if (!problem.packed) return;
#pragma unroll 1
  for (int end = 0; end < 2; ++end) {
    fill_padding(arguments, 0, problem.unclaimed_rows(end == 0), block, gridDim.x);
  }
}

// A warp takes a run of one row's channels. The more parts there are, the shorter the run, and the
// more of its lanes share out the parts, so that they seldom wait for more than one round of loads.
__device__ __forceinline__ void merge(const Arguments& arguments, const Seam& seam) {
  const int width = arguments.problem().value_dim;
  int run_lanes = cuda::warp_size;
  int fan = 1;
  for (; run_lanes > 2 && fan * RowSum::parts_at_once < seam.parts; run_lanes /= 2) fan *= 2;

  const unsigned lane = threadIdx.x % cuda::warp_size;
  const int first_part = lane * fan / cuda::warp_size;
  const unsigned runs = ceil_div(width * fan, cuda::warp_size * RowSum::held);
  const int64_t stride = int64_t{seam.rows.count} * Parts::pitch(width);
#pragma unroll 1
  for (unsigned run = seam.sharer * warps + threadIdx.x / cuda::warp_size;
       run < seam.rows.count * runs; run += seam.sharers * warps) {
    const int row = run / runs;
    const float* const parts = arguments.parts.rows + (seam.first + row) * Parts::pitch(width);
    RowSum sum(arguments, (run % runs * run_lanes + (lane & (run_lanes - 1))) * RowSum::held);
    RowSum::Destination destination = sum.destination(seam.rows, row);
    destination.out = cuda::unhoisted(destination.out);  // nor sunk below the wait
    cuda::wait_for_previous_kernel();
#pragma unroll 1
    for (int part = 0; part < seam.parts; part += RowSum::parts_at_once * fan) {
      const int own = RowSum::parts_at_once * first_part + part;
      sum.add(parts + own * stride, stride, seam.parts - own, width);
    }
    sum.add_lanes(run_lanes);
    if (first_part == 0) sum.store_result(destination);
    __syncwarp();
  }
}

// It is small enough to wait beside the decoding kernel, so that the kernel after it can start.
__global__ void __launch_bounds__(threads, cuda::compiled_version >= 90 ? 8 : 6)
    merge_kernel(const __grid_constant__ Arguments arguments) {
#if __CUDA_ARCH__ >= 800
  cuda::allow_next_kernel();
  const Division& division = arguments.division;
  const Problem& problem = arguments.problem();
  const unsigned seam_blocks = arguments.plan.seam_blocks;
  const unsigned index = blockIdx.x / seam_blocks;
  const EvenCuts& even_cuts = arguments.plan.even_cuts;
  if (!even_cuts) cuda::wait_for_previous_kernel();

  Seam seam;
  if (even_cuts) {
    seam = even_cuts.seam(index);
  } else if (!division.has_fixed_cuts()) {
    seam = arguments.parts.seams[index];
  } else if (const int batch = index / problem.kv_heads; batch < problem.batch) {
    seam = division.fixed_seam(problem.sequence(batch), batch, index % problem.kv_heads);
  }
  seam.sharer = seam.sharer * seam_blocks + blockIdx.x % seam_blocks;
  seam.sharers *= seam_blocks;
  if (seam.parts > 1) merge(arguments, seam);
  finish_batch(arguments);
#endif
}

}  // namespace treadle::attention::decode
