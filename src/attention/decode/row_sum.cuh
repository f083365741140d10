// One row's attention over some of its keys, held by a warp, to which more can be added.
#pragma once

#include <cfloat>
#include <numbers>

#include "attention/decode/arguments.cuh"
#include "attention/softmax.cuh"
#include "cuda/convert.cuh"

namespace treadle::attention::decode {

// In memory, `width` weighted sums of values are followed by the scores' maximum and the sum of
// weights. They stay apart because an lse loses the sum where scores are huge.
template <int head_dim>
class RowSum {
 public:
  __device__ explicit RowSum(const Arguments& arguments) : arguments_(arguments) {}

  __device__ __forceinline__ void add(const float* part, int width) {
    const float2 totals = *reinterpret_cast<const float2*>(part + width);
    const float maximum = fmaxf(maximum_, totals.x);
    const float own = fast_exp2((maximum_ - maximum) * arguments_.softmax_scale);
    const float other = fast_exp2((totals.x - maximum) * arguments_.softmax_scale);
    maximum_ = maximum;
    sum_ = fmaf(sum_, own, totals.y * other);
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const Four four =
          channel(run) < width ? *reinterpret_cast<const Four*>(part + channel(run)) : Four{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values_[run].at[i] = fmaf(values_[run].at[i], own, four.at[i] * other);
      }
    }
  }

  __device__ __forceinline__ void store_part(float* part, int width) const {
    if (channel(0) == 0) *reinterpret_cast<float2*>(part + width) = {maximum_, sum_};
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      if (channel(run) < width) *reinterpret_cast<Four*>(part + channel(run)) = values_[run];
    }
  }

  // As the final result of the `index`th of `rows`.
  __device__ __forceinline__ void store_result(const GroupRows& rows, int index) const {
    const Problem& problem = arguments_.problem();
    const int group_size = arguments_.division.group_size();
    const int query = rows.first_query_row + (rows.first + index) / group_size;
    const int head = rows.kv_head * group_size + (rows.first + index) % group_size;
    store_result(rows.batch, query, head, problem.sink(rows.batch, head));
  }

  // With nothing added and no sink, this is a row of padding.
  __device__ __forceinline__ void store_result(int batch, int row, int head, float sink) const {
    const Problem& problem = arguments_.problem();
    const RowTotal total(maximum_ * (arguments_.softmax_scale * std::numbers::ln2_v<float>), sum_,
                         sink);
    if (channel(0) == 0 && problem.lse.data != nullptr) {
      *problem.lse.at<float>(batch, row, head) = total.lse;
    }
    const float factor = total.factor * problem.scores.dropout.factor;
    const int64_t first = problem.out.index(batch, row, head);
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      if (channel(run) >= problem.value_dim) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value = values_[run].at[i] * factor;
        cuda::write_floats<1>(problem.out_dtype, static_cast<std::byte*>(problem.out.data),
                              first + (channel(run) + i) * problem.out.channel_stride, &value);
      }
    }
  }

 private:
  struct alignas(16) Four {
    float at[4];
  };

  static constexpr int runs = ceil_div(head_dim, 4 * cuda::warp_size);

  // The first of this lane's four.
  __device__ __forceinline__ static int channel(int run) {
    return 4 * (run * cuda::warp_size + threadIdx.x % cuda::warp_size);
  }

  const Arguments& arguments_;
  float maximum_ = -FLT_MAX;
  float sum_ = 0;
  Four values_[runs]{};
};

}  // namespace treadle::attention::decode
