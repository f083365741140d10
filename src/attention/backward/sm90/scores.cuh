// The arithmetic on a warp's transposed scores: a row for each of 16 keys, a column for each query.
#pragma once

#include "attention/backward/sm90/block.cuh"
#include "attention/dropout.cuh"
#include "attention/mask.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention::backward::sm90 {

// Calls `visit(row, index, term)` for each of a lane's scores, with its query's entry of `terms`.
template <int queries, class Visit>
__device__ __forceinline__ void for_each_score(const float (&terms)[queries], Visit visit) {
  const float4* const own = reinterpret_cast<const float4*>(terms) + cuda::lane_in_quad();
#pragma unroll
  for (int first = 0; first < cuda::Sums<queries>::per_row; first += 4) {
    const float4 four = own[first];
    const float each[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int row = 0; row < cuda::rows_per_lane; ++row) visit(row, first + i, each[i]);
    }
  }
}

// `band` is transposed, and counts from the warp's first key. Rows from `keys` on are hidden too.
template <int queries>
__device__ __forceinline__ void mask_transposed(cuda::Sums<queries>& scores, Band band, int keys,
                                                int first_query) {
#pragma unroll
  for (int row = 0; row < cuda::rows_per_lane; ++row) {
    const int key = cuda::fragment_row(row);
    const int end = key < keys ? band.key_end(key) : 0;
    hide(scores, row, ~bits_from(band.key_begin(key) - first_query) | bits_from(end - first_query));
  }
}

// Turns scores into weights. `scale` includes log2(e).
template <int queries>
__device__ __forceinline__ void weigh(cuda::Sums<queries>& scores, float scale,
                                      const StepTerms<queries>& terms) {
  for_each_score(terms.shifts, [&](int row, int i, float shift) {
    float exponent = fmaf(scores(row, i), scale, -shift);
    asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(exponent));
    scores(row, i) = fast_exp2(exponent);
  });
}

// Turns the weights' gradients into the scores'.
template <int queries>
__device__ __forceinline__ void differentiate(cuda::Sums<queries>& gradients,
                                              cuda::Sums<queries>& weights,
                                              const StepTerms<queries>& terms) {
  for_each_score(terms.deltas, [&](int row, int i, float delta) {
    gradients(row, i) = d_score(weights(row, i), gradients(row, i), delta);
  });
}

// Softcap, ALiBi and dropout on one step's scores. Each is a pass behind a uniform branch.
template <int queries>
class GeneralScorer {
 public:
  using Scores = cuda::Sums<queries>;

  __device__ __forceinline__ explicit GeneralScorer(const Arguments& arguments)
      : options_(arguments.problem.forward.scores), scales_(arguments.scales) {}

  // Needs no scores, so it can run beside their products.
  __device__ __forceinline__ void prepare(const Tile& tile, Step step, int warp_row) {
    const int head = tile.first_head + step.member;
    const int first_key = tile.first_key + warp_row;
    slope_ = options_.slope(tile.batch, head);
    distance_ = tile.diagonal + step.query - first_key;
    if (options_.dropout) draw({tile.batch, head, step.query, first_key});
  }

  // Turns q . k into what `weigh` takes, and d_out . v into what `differentiate` does. Every pass
  // works in place: a value that outlived its branch anywhere else would be spilled.
  __device__ __forceinline__ void apply(Scores& scores, Scores& gradients,
                                        const StepTerms<queries>& terms) const {
    if (options_.dropout) drop_gradients(gradients);
    if (options_.softcap != 0) cap(scores, gradients, terms);
    if (scales_.has_own) add_alibi(scores);
  }

  // dv then lacks dropout's factor.
  template <class Element>
  __device__ __forceinline__ void drop(cuda::Operand<Element, queries>& weights) const {
    if (!options_.dropout) return;
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
#pragma unroll
      for (int i = 0; i < Scores::per_row; ++i) {
        if (is_dropped(row, i)) weights.pairs[i / 2 * 2 + row] &= i % 2 == 0 ? 0xffff0000 : 0xffff;
      }
    }
  }

 private:
  // A Philox call serves a query's two neighbouring keys, and the two 8 further on. So lanes that
  // are a quad apart each make the calls for half of their queries.
  __device__ __forceinline__ void draw(Corner corner) {
    const Dropout& dropout = options_.dropout;
    const unsigned lane = cuda::unhoisted_lane();
    const uint64_t seed = cuda::unhoisted(dropout.seed());
    const uint32_t key = corner.key + dropout.k_offset + lane / cuda::quad_size;
    const uint32_t odd = key % 2;
    const uint32_t query = corner.query + dropout.q_offset + lane % cuda::quad_size * 2 + odd;
    uint32_t theirs[cuda::rows_per_lane]{};
#pragma unroll 2
    for (uint32_t i = 0; i < Scores::per_row; i += 2) {
      const PhiloxWords words =
          Dropout::draws(seed, corner.sequence, corner.head, query + 4 * i, Dropout::block_of(key));
#pragma unroll
      for (int row = 0; row < cuda::rows_per_lane; ++row) {
        const uint32_t word = (key & dropout_keys) == 0 ? words.at[row] : words.at[2 + row];
        dropped_[row] |= (dropout.keeps(word, odd) ? 0 : 1U) << (i + odd);
        theirs[row] |= (dropout.keeps(word, 1 - odd) ? 0 : 1U) << (i + odd);
      }
    }
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      dropped_[row] |= __shfl_xor_sync(cuda::all_lanes, theirs[row], cuda::quad_size);
    }
  }

  __device__ __forceinline__ bool is_dropped(int row, int index) const {
    return (dropped_[row] & 1U << index) != 0;
  }

  __device__ __forceinline__ void drop_gradients(Scores& gradients) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
#pragma unroll
      for (int i = 0; i < Scores::per_row; ++i) {
        gradients(row, i) = is_dropped(row, i) ? 0 : gradients(row, i) * options_.dropout.factor;
      }
    }
  }

  // Shrinks each gradient's distance from delta by the softcap's slope.
  __device__ __forceinline__ void cap(Scores& scores, Scores& gradients,
                                      const StepTerms<queries>& terms) const {
    for_each_score(terms.deltas, [&](int row, int i, float delta) {
      float& score = scores(row, i);
      score = fast_tanh(score * scales_.before_tanh);
      gradients(row, i) = fmaf(gradients(row, i) - delta, softcap_slope(score), delta);
    });
  }

  __device__ __forceinline__ void add_alibi(Scores& scores) const {
    const int lane = static_cast<int>(cuda::unhoisted_lane());
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const auto first = static_cast<float>(distance_ + lane % cuda::quad_size * 2 -
                                            lane / cuda::quad_size - 8 * row);
#pragma unroll
      for (int i = 0; i < Scores::per_row; ++i) {
        const float distance = fabsf(first + (i / 2 * 8 + i % 2));
        scores(row, i) = fmaf(distance, -slope_, scores(row, i) * scales_.own);
      }
    }
  }

  const ScoreOptions& options_;
  const Scales& scales_;
  float slope_;
  int distance_;  // of the step's first query's diagonal from the warp's first key
  uint32_t dropped_[cuda::rows_per_lane]{};  // a bit for each of the lane's scores
};

}  // namespace treadle::attention::backward::sm90
