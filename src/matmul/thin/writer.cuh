// Takes a cluster's sums from its fragments to out. They pass through shared memory, which turns
// them, joins the parts of K, and brings a gate to its up projection.
#pragma once

#include "cuda/convert.cuh"
#include "matmul/cuda/finish.cuh"
#include "matmul/thin/block.cuh"

namespace treadle::matmul::thin {

template <int width>
class Writer {
 public:
  __device__ Writer(const Arguments& arguments, Shared& shared, int split, int slab)
      : arguments_(arguments),
        division_(arguments.division),
        sums_(reinterpret_cast<SumsRow*>(shared.ring() + division_.sums_offset)),
        split_(split),
        slab_(slab) {}

  __device__ __forceinline__ void prefetch_bias(const Tile& tile) const {
    const Product& product = arguments_.product;
    const int column = tile.column_of(slab_, product.is_gated) + own_column();
    if (product.epilogue.has_bias && column < product.columns) {
      const Matrix& bias = product.epilogue.bias;
      cuda::prefetch_line(bias.shifted(bias.offset(0, column)).data);
    }
  }

  // For all consumers of a cluster.
  __device__ __forceinline__ void write(Sums<width>& sums, const Tile& tile) const {
    meet_consumers();  // none still reads the ring, or the last tile's sums
    put(sums);
    if (division_.splits > 1) {
      share_in_cluster();
    } else {
      meet_consumers();
    }
    if (arguments_.is_direct) {
      finish<true>(tile);
    } else {
      finish<false>(tile);
    }
  }

  // For the producer's warp, since a cluster's barrier counts every thread.
  __device__ __forceinline__ static void stand_by(const Division& division) {
    if (division.splits > 1) meet_in_cluster();
  }

 private:
  using SumsRow = float[sums_pitch];
  using Run = float[run_columns];
  static constexpr int runs_in_row = slab_columns / run_columns;
  static constexpr int rows_at_once = warpgroup_size / runs_in_row;

  __device__ __forceinline__ static int own_column() {
    return static_cast<int>(threadIdx.x % runs_in_row * run_columns);
  }

  __device__ __forceinline__ void meet_consumers() const {
    asm volatile("bar.sync 1, %0;" ::"r"(division_.slabs * warpgroup_size) : "memory");
  }

  // A fragment's rows are columns of out.
  __device__ __forceinline__ void put(Sums<width>& sums) const {
    const int warp = threadIdx.x / cuda::warp_size % warps_per_group;
    SumsRow* rows = sums_ + slab_ * division_.sums_rows + 2 * cuda::lane_in_quad();
#pragma unroll
    for (int group = 0; group < width / row_group; ++group) {
      if (group * row_group >= division_.sums_rows) break;
#pragma unroll
      for (int half = 0; half < cuda::rows_per_lane; ++half) {
        const int column = warp * cuda::fragment_rows + cuda::fragment_row(half);
        rows[group * row_group][column] = sums(half, 2 * group);
        rows[group * row_group + 1][column] = sums(half, 2 * group + 1);
      }
    }
  }

  // Adds up a run's parts in the order of their ranks, so that results repeat bit for bit.
  __device__ __forceinline__ void gather(Run& run, const float* own) const {
    constexpr int together = 4;
    float4 total{};
    if (division_.splits == 1) {
      total = *reinterpret_cast<const float4*>(own);
    } else {
#pragma unroll 1
      for (int first = 0; first < division_.splits; first += together) {
        float4 parts[together];
#pragma unroll
        for (int i = 0; i < together; ++i) {
          parts[i] = read_from_block(cuda::shared_address(own), first + i, division_.splits);
        }
#pragma unroll
        for (const float4& part : parts) {
          total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
      }
    }
    run[0] = total.x;
    run[1] = total.y;
    run[2] = total.z;
    run[3] = total.w;
  }

  // The blocks of a cluster take the rows in turn. A gate's warpgroup and its up projection's share
  // those of their columns. The direct case has code of its own, which is a tenth as long.
  template <bool is_direct>
  __device__ __forceinline__ void finish(const Tile& tile) const {
    const Product& product = arguments_.product;
    const Matrix& out = product.out;
    const bool is_gated = !is_direct && product.is_gated;
    const int64_t start =
        tile.outer * arguments_.outer_stride + tile.inner * arguments_.inner_stride;
    const int column = tile.column_of(slab_, is_gated) + own_column();
    const int columns_left = static_cast<int>(product.columns) - column;
    const int rows = columns_left > 0 ? static_cast<int>(product.rows) : 0;
    const int places = rows_at_once << int{is_gated};
    const int place = static_cast<int>(threadIdx.x / runs_in_row) & (places - 1);
    const SumsRow* first = sums_ + (slab_ & ~int{is_gated}) * division_.sums_rows;

#pragma unroll 1
    for (int row = split_ + place * division_.splits; row < rows;
         row += places * division_.splits) {
      Run sums;
      gather(sums, &first[row][own_column()]);
      if constexpr (!is_direct) {
        Run ups{};
        if (is_gated) gather(ups, &first[division_.sums_rows + row][own_column()]);
        finish_run(product.shifted({.out = start}), row, column, sums, ups);
      }

      if (is_direct || arguments_.has_whole_runs) {
        cuda::write_floats<run_columns>(out.dtype, out.data, start + row * out.row_stride + column,
                                        sums);
      } else {
#pragma unroll
        for (int i = 0; i < run_columns; ++i) {
          if (i >= columns_left) break;
          cuda::write_floats<1>(out.dtype, out.data, start + out.offset(row, column + i), &sums[i]);
        }
      }
    }
  }

  const Arguments& arguments_;
  const Division& division_;
  SumsRow* sums_;  // slab after slab
  int split_;
  int slab_;
};

}  // namespace treadle::matmul::thin
