// A block's part of `out` and `lse`: one tile of one head's rows, and one slab of the channels.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/sm80/work.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention::sm80 {

// Writes the first `count` of two values, in any dtype. A call is shorter than its three cases.
__device__ __noinline__ inline void store_pair(void* data, DType dtype, int64_t index,
                                               int64_t stride, int count, float low, float high) {
  const auto store = [&](auto* elements) {
    if (count > 0) elements[index] = low;
    if (count > 1) elements[index + stride] = high;
  };
  if (dtype == DType::float16) return store(static_cast<cuda::Float16*>(data));
  if (dtype == DType::bfloat16) return store(static_cast<cuda::BFloat16*>(data));
  store(static_cast<float*>(data));
}

template <class Element, Shape shape>
class Output {
 public:
  __device__ Output(const Arguments& arguments, const Work& work)
      : problem_(arguments.problem),
        tile_(work.tile),
        head_(work.head),
        first_channel_(shape.general ? work.first_channel : 0),
        in_chunks_(arguments.in_chunks.out) {}

  // Gives the tile's rows that belong to no sequence their 0 and -inf.
  __device__ __forceinline__ void fill_padding() const {
    const unsigned lane = threadIdx.x % cuda::warp_size;
#pragma unroll 1
    for (int row = tile_.live + threadIdx.x / cuda::warp_size; row < tile_.queries.count;
         row += shape.warps) {
      if (lane == 0) store_lse(row, -INFINITY);
#pragma unroll 1
      for (int channel = lane; channel < channels(); channel += cuda::warp_size) {
        const int64_t index = index_of(row) + channel * stride();
        if (shape.general && problem_.out_dtype == DType::float32) {
          static_cast<float*>(problem_.out.data)[index] = 0;
        } else {
          static_cast<uint16_t*>(problem_.out.data)[index] = 0;
        }
      }
    }
  }

  // Writes a warp's 16 rows from `first_row` on, but for padding.
  __device__ __forceinline__ void store(cuda::Sums<shape.value_dim>& sums, const RowValues& lse,
                                        int first_row) const {
    const int rows = tile_.live - first_row;
    const int own = cuda::lane_in_quad();
    if (own < cuda::rows_per_lane && cuda::fragment_row(own) < rows) {
      store_lse(first_row + cuda::fragment_row(own), own == 0 ? lse[0] : lse[1]);
    }

    if (!shape.general || in_chunks_) {
      cuda::Operand<Element, shape.value_dim> rounded;
      rounded.round_from(sums);
      cuda::store_rows(rounded, static_cast<Element*>(problem_.out.data) + index_of(first_row),
                       problem_.out.row_stride, rows, channels());
    } else {
      scatter(sums, first_row);
    }
  }

 private:
  __device__ __forceinline__ void scatter(cuda::Sums<shape.value_dim>& sums, int first_row) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      if (cuda::fragment_row(row) >= tile_.live - first_row) continue;
      const int64_t first = index_of(first_row + cuda::fragment_row(row));
#pragma unroll
      for (int i = 0; i < sums.per_row; i += 2) {
        const int channel = i * cuda::quad_size + 2 * cuda::lane_in_quad();
        store_pair(problem_.out.data, problem_.out_dtype, first + channel * stride(), stride(),
                   channels() - channel, sums(row, i), sums(row, i + 1));
      }
    }
  }

  __device__ __forceinline__ int64_t stride() const {
    return shape.general ? problem_.out.channel_stride : 1;
  }

  __device__ __forceinline__ int channels() const {
    return min(problem_.value_dim - first_channel_, shape.value_dim);
  }

  // Of a row's first element.
  __device__ __forceinline__ int64_t index_of(int row) const {
    return problem_.out.index(tile_.batch, tile_.queries.first + row, head_) +
           first_channel_ * stride();
  }

  __device__ __forceinline__ void store_lse(int row, float lse) const {
    if (problem_.lse.data == nullptr || first_channel_ != 0) return;
    *problem_.lse.at<float>(tile_.batch, tile_.queries.first + row, head_) = lse;
  }

  const Problem& problem_;
  const QueryTile tile_;
  const int head_;
  const int first_channel_;
  const bool in_chunks_;
};

}  // namespace treadle::attention::sm80
