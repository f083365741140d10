// A few channels of one row's attention over some of its keys, to which more keys can be added.
#pragma once

#include <array>
#include <cfloat>
#include <numbers>

#include "attention/decode/arguments.cuh"
#include "attention/decode/codes.cuh"
#include "attention/softmax.cuh"
#include "cuda/convert.cuh"

namespace treadle::attention::decode {

// In memory, `width` weighted sums of values are followed by the scores' maximum and the sum of
// weights. They stay apart because an lse loses the sum where scores are huge.
class RowSum {
 public:
  static constexpr int held = 4;  // channels
  static constexpr int parts_at_once = 4;

  __device__ RowSum(const Arguments& arguments, int first_channel)
      : arguments_(arguments), channel_(first_channel) {}

  // Adds the first few of `count` parts that lie `stride` apart. No load waits for another.
  __device__ __forceinline__ void add(const float* parts, int64_t stride, int count, int width) {
    float2 totals[parts_at_once];
    Values values[parts_at_once];
    float maximum = maximum_;
#pragma unroll
    for (int i = 0; i < parts_at_once; ++i, parts += stride) {
      totals[i] = i < count ? *reinterpret_cast<const float2*>(parts + width) : float2{-FLT_MAX, 0};
      values[i] = {};
      if (i < count && channel_ < width) {
        values[i] = *reinterpret_cast<const Values*>(parts + channel_);
      }
      maximum = fmaxf(maximum, totals[i].x);
    }
    raise_to(maximum);
#pragma unroll
    for (int i = 0; i < parts_at_once; ++i) {
      const float weight = weight_of(totals[i].x);
      sum_ = fmaf(totals[i].y, weight, sum_);
#pragma unroll
      for (int j = 0; j < held; ++j) values_[j] = fmaf(values[i][j], weight, values_[j]);
    }
  }

  // Adds up the lanes that lie a multiple of `distance` apart, which is a power of two.
  __device__ __forceinline__ void add_lanes(int distance) {
#pragma unroll 1
    for (; distance < cuda::warp_size; distance *= 2) {
      raise_to(fmaxf(maximum_, __shfl_xor_sync(cuda::all_lanes, maximum_, distance)));
      sum_ += __shfl_xor_sync(cuda::all_lanes, sum_, distance);
#pragma unroll
      for (float& value : values_) value += __shfl_xor_sync(cuda::all_lanes, value, distance);
    }
  }

  // Undoes what a quantized cache did to the values. For a whole warp, with channels in order.
  __device__ __forceinline__ void restore(const Quantization& storage) {
    if (storage.rotated) rotate_group(values_);
    const float scale = tensor_scale(storage);
#pragma unroll
    for (float& value : values_) value *= scale;
  }

  __device__ __forceinline__ void store_part(float* part, int width) const {
    if (channel_ == 0) *reinterpret_cast<float2*>(part + width) = {maximum_, sum_};
    if (channel_ < width) *reinterpret_cast<Values*>(part + channel_) = values_;
  }

  // Where a final result goes. Finding it reads no memory, and so can be done ahead.
  struct Destination {
    std::byte* out;  // this lane's first channel
    float* lse;      // null unless this lane writes one
    int batch;
    int head;
  };

  __device__ __forceinline__ Destination destination(int batch, int row, int head) const {
    const Problem& problem = arguments_.problem();
    const int64_t first =
        problem.out.index(batch, row, head) + channel_ * problem.out.channel_stride;
    const bool has_lse = (channel_ == 0) & (problem.lse.data != nullptr);
    return {static_cast<std::byte*>(problem.out.data) + first * size_of(problem.out_dtype),
            has_lse ? problem.lse.at<float>(batch, row, head) : nullptr, batch, head};
  }

  // Of the `index`th of `rows`.
  __device__ __forceinline__ Destination destination(const GroupRows& rows, int index) const {
    const Place place = arguments_.division.place(rows, index);
    return destination(rows.batch, rows.first_query_row + place.query, place.head);
  }

  __device__ __forceinline__ void store_result(const Destination& to) const {
    store_result(to, arguments_.problem().sink(to.batch, to.head));
  }

  // With nothing added and no sink, this is a row of padding.
  __device__ __forceinline__ void store_result(const Destination& to, float sink) const {
    const Problem& problem = arguments_.problem();
    const RowTotal total(maximum_ * (arguments_.softmax_scale * std::numbers::ln2_v<float>), sum_,
                         sink);
    if (to.lse != nullptr) *to.lse = total.lse;
    if (channel_ >= problem.value_dim) return;

    Values results = values_;
    for (float& result : results) result *= total.factor * problem.scores.dropout.factor;
    if (arguments_.plan.out_in_fours) {
      return cuda::write_floats<held>(problem.out_dtype, to.out, 0, results.data());
    }
#pragma unroll
    for (int i = 0; i < held; ++i) {
      cuda::write_floats<1>(problem.out_dtype, to.out, i * problem.out.channel_stride, &results[i]);
    }
  }

 private:
  struct alignas(16) Values : std::array<float, held> {};

  __device__ __forceinline__ float weight_of(float maximum) const {
    return fast_exp2((maximum - maximum_) * arguments_.softmax_scale);
  }

  __device__ __forceinline__ void raise_to(float maximum) {
    const float before = maximum_;
    maximum_ = maximum;
    const float correction = weight_of(before);
    sum_ *= correction;
#pragma unroll
    for (float& value : values_) value *= correction;
  }

  const Arguments& arguments_;
  const int channel_;
  float maximum_ = -FLT_MAX;
  float sum_ = 0;
  Values values_{};
};

}  // namespace treadle::attention::decode
