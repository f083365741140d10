// One row's attention over some of its keys, held by a few neighbouring lanes, to which more can be
// added.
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
  // A block holds `per_block` rows at once, of which this lane's has the `index`.
  static constexpr int lanes = head_dim / 8;
  static constexpr int per_block = threads / lanes;
  __device__ __forceinline__ static int index() { return threadIdx.x / lanes; }

  __device__ explicit RowSum(const Arguments& arguments) : arguments_(arguments) {}

  // Adds up to `most` of `count` parts that lie `stride` apart. No load waits for another.
  template <int most>
  __device__ __forceinline__ void add(const float* parts, int64_t stride, int count, int width) {
    float2 totals[most];
    Eight values[most];
    float maximum = maximum_;
#pragma unroll
    for (int i = 0; i < most; ++i, parts += stride) {
      totals[i] = i < count ? *reinterpret_cast<const float2*>(parts + width) : float2{-FLT_MAX, 0};
      values[i] = {};
      if (i < count && channel() < width)
        values[i] = *reinterpret_cast<const Eight*>(parts + channel());
      maximum = fmaxf(maximum, totals[i].x);
    }

    const float correction = fast_exp2((maximum_ - maximum) * arguments_.softmax_scale);
    maximum_ = maximum;
    sum_ *= correction;
    for (float& value : values_.at) value *= correction;
#pragma unroll
    for (int i = 0; i < most; ++i) {
      const float weight = fast_exp2((totals[i].x - maximum) * arguments_.softmax_scale);
      sum_ = fmaf(totals[i].y, weight, sum_);
#pragma unroll
      for (int j = 0; j < 8; ++j) values_.at[j] = fmaf(values[i].at[j], weight, values_.at[j]);
    }
  }

  __device__ __forceinline__ void store_part(float* part, int width) const {
    if (channel() == 0) *reinterpret_cast<float2*>(part + width) = {maximum_, sum_};
    if (channel() < width) *reinterpret_cast<Eight*>(part + channel()) = values_;
  }

  // As the final result of the `index`th of `rows`.
  __device__ __forceinline__ void store_result(const GroupRows& rows, int index) const {
    const unsigned group_size = arguments_.division.group_size();
    const unsigned row = rows.first + index;
    const int head = rows.kv_head * group_size + row % group_size;
    store_result(rows.batch, rows.first_query_row + row / group_size, head,
                 arguments_.problem().sink(rows.batch, head));
  }

  // With nothing added and no sink, this is a row of padding.
  __device__ __forceinline__ void store_result(int batch, int row, int head, float sink) const {
    const Problem& problem = arguments_.problem();
    const RowTotal total(maximum_ * (arguments_.softmax_scale * std::numbers::ln2_v<float>), sum_,
                         sink);
    if (channel() == 0 && problem.lse.data != nullptr) {
      *problem.lse.at<float>(batch, row, head) = total.lse;
    }
    if (channel() >= problem.value_dim) return;

    Eight results = values_;
    for (float& result : results.at) result *= total.factor * problem.scores.dropout.factor;
    auto* const out = static_cast<std::byte*>(problem.out.data);
    const int64_t stride = problem.out.channel_stride;
    const int64_t first = problem.out.index(batch, row, head) + channel() * stride;
    if (arguments_.plan.out_in_fours) {
      cuda::write_floats<4>(problem.out_dtype, out, first, results.at);
      cuda::write_floats<4>(problem.out_dtype, out, first + 4, results.at + 4);
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      cuda::write_floats<1>(problem.out_dtype, out, first + i * stride, results.at + i);
    }
  }

 private:
  struct alignas(16) Eight {
    float at[8];
  };

  // The first of this lane's eight.
  __device__ __forceinline__ static int channel() { return threadIdx.x % lanes * 8; }

  const Arguments& arguments_;
  float maximum_ = -FLT_MAX;
  float sum_ = 0;
  Eight values_{};
};

}  // namespace treadle::attention::decode
