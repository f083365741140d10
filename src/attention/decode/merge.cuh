// The kernel that follows a decoding kernel. It merges the parts, fills the rows that belong to no
// sequence, and flags bad lengths.
#pragma once

#include "attention/decode/row_sum.cuh"

namespace treadle::attention::decode {

inline constexpr int seam_blocks = 4;  // that share a seam's rows
inline constexpr int parts_at_once = 5;

// Rows of `out` and `lse`, shared among `team` blocks, of which this is `member`.
template <int head_dim>
__device__ __forceinline__ void fill_padding(const Arguments& arguments, int batch, int first,
                                             int count, int member, int team) {
  const int heads = arguments.problem().heads;
#pragma unroll 1
  for (int row = member; row < count; row += team) {
#pragma unroll 1
    for (int head = RowSum<head_dim>::index(); head < heads; head += RowSum<head_dim>::per_block) {
      RowSum<head_dim>(arguments).store_result(batch, first + row, head, -INFINITY);
    }
  }
}

template <int head_dim>
__device__ __forceinline__ void finish_batch(const Arguments& arguments) {
  const Problem& problem = arguments.problem();
  if (!problem.has_lengths()) return;
#pragma unroll 1
  for (int batch = blockIdx.x / seam_blocks; batch < problem.batch;
       batch += gridDim.x / seam_blocks) {
    const Sequence sequence = problem.sequence(batch);
    if (sequence.fault != Fault::none) *arguments.fault = sequence.fault;
    fill_padding<head_dim>(arguments, batch, sequence.queries.first + sequence.queries.count,
                           sequence.padding, blockIdx.x % seam_blocks, seam_blocks);
  }
  if (!problem.packed) return;
#pragma unroll 1
  for (int end = 0; end < 2; ++end) {
    const Rows rows = problem.unclaimed_rows(end == 0);
    fill_padding<head_dim>(arguments, 0, rows.first, rows.count, blockIdx.x, gridDim.x);
  }
}

// Every `every`th part of one of a seam's rows, from `first` on.
template <int head_dim>
__device__ __forceinline__ RowSum<head_dim> add_parts(const Arguments& arguments, const Seam& seam,
                                                      int row, int first, int every) {
  const int width = arguments.problem().value_dim;
  const int64_t stride = int64_t{seam.rows.count} * Parts::pitch(width);
  const float* const parts = arguments.parts.rows + (seam.first + row) * Parts::pitch(width);
  RowSum<head_dim> sum(arguments);
#pragma unroll 1
  for (int part = first; part < seam.parts; part += parts_at_once * every) {
    sum.template add<parts_at_once>(parts + part * stride, every * stride,
                                    ceil_div(seam.parts - part, every), width);
  }
  return sum;
}

// With few parts a block merges several rows at once, and with many it shares out one row's.
template <int head_dim>
__device__ __forceinline__ void merge(const Arguments& arguments, const Seam& seam) {
  using Sum = RowSum<head_dim>;
  constexpr int pitch = Shape{head_dim}.result_pitch();
  __shared__ __align__(16) float shares[Sum::per_block][pitch];
  const int member = blockIdx.x % seam_blocks;
  if (seam.parts <= 2 * parts_at_once) {
#pragma unroll 1
    for (int row = member * Sum::per_block + Sum::index(); row < seam.rows.count;
         row += seam_blocks * Sum::per_block) {
      add_parts<head_dim>(arguments, seam, row, 0, 1).store_result(seam.rows, row);
    }
    return;
  }

  const int width = arguments.problem().value_dim;
#pragma unroll 1
  for (int row = member; row < seam.rows.count; row += seam_blocks) {
    add_parts<head_dim>(arguments, seam, row, Sum::index(), Sum::per_block)
        .store_part(shares[Sum::index()], width);
    __syncthreads();
    if (Sum::index() == 0) {
      Sum whole(arguments);
#pragma unroll
      for (int first = 0; first < Sum::per_block; first += 4) {
        whole.template add<4>(shares[first], pitch, 4, width);
      }
      whole.store_result(seam.rows, row);
    }
    __syncthreads();
  }
}

template <int head_dim>
__global__ void __launch_bounds__(threads)
    merge_kernel(const __grid_constant__ Arguments arguments) {
#if __CUDA_ARCH__ >= 800
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();

  const Division& division = arguments.division;
  const Problem& problem = arguments.problem();
  const int index = blockIdx.x / seam_blocks;
  Seam seam;
  if (!division.has_fixed_cuts()) {
    seam = arguments.parts.seams[index];
  } else if (const int batch = index / problem.kv_heads; batch < problem.batch) {
    seam = division.fixed_seam(problem.sequence(batch), batch, index % problem.kv_heads);
  }
  if (seam.parts > 1) merge<head_dim>(arguments, seam);
  finish_batch<head_dim>(arguments);
#endif
}

}  // namespace treadle::attention::decode
