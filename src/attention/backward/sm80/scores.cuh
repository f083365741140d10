// A warp's patch of one step's scores: from the tiles of q, k, v and d_out to the weights and the
// gradients of q . k, which it leaves in shared memory. gradient.h has the formulas.
#pragma once

#include <cstdint>
#include <numbers>

#include "attention/backward/sm80/output.cuh"
#include "attention/backward/sm80/patches.cuh"
#include "attention/backward/sm80/work.cuh"
#include "attention/dropout.cuh"
#include "attention/mask.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention::backward::sm80 {

template <class Element, Shape shape>
class ScorePatch {
 public:
  __device__ ScorePatch(const Arguments& arguments, Shared<shape>& shared, Step step, Origin origin)
      : arguments_(arguments),
        options_(arguments.problem.forward.scores),
        shared_(shared),
        step_(step),
        origin_(origin) {}

  // `is_edge` if the band may hide some of the step's scores.
  __device__ __forceinline__ void find_plain(bool is_edge) const {
    Sums scores = product(shared_.q, shared_.k);
    if (is_edge) hide_outside_band(scores);
    Sums gradients = product(shared_.d_out, shared_.v);
#pragma unroll
    for (int strip = 0; strip < Sums::count; ++strip) {
      weigh_and_differentiate(scores.strips[strip], gradients.strips[strip], strip);
      store(shared_.weights, rounded(scores.strips[strip]), strip);
      store(shared_.d_products, rounded(gradients.strips[strip]), strip);
    }
  }

  __device__ __forceinline__ void find_general(bool is_edge, bool blocks_differ) const {
    static_assert(Sums::count == 1 && keys % quad_span == 0);
    const KeyTile& tile = shared_.work.tile;
    const Corner corner{tile.batch, shared_.work.first_head + step_.member,
                        step_.query + origin_.row, tile.first_key + origin_.column};
    const Scorer scorer(options_, arguments_.scales,
                        {.sequence = corner.sequence,
                         .head = corner.head,
                         .first_query = corner.query,
                         .queries = tile.queries.count - corner.query,
                         .keys = tile.band.keys,
                         .diagonal = tile.diagonal,
                         .slope = options_.slope(corner.sequence, corner.head)});
    const auto inputs = scorer.read<keys>(corner.key, blocks_differ);

    const Sums products = product(shared_.q, shared_.k);
    Sums scores = products;
    scorer.apply(scores.strips[0], inputs);
    if (is_edge) hide_outside_band(scores);

    Strip gradients = product(shared_.d_out, shared_.v).strips[0];
    const Rounded kept = drop_gradients(gradients, corner);
    weigh_and_differentiate(scores.strips[0], gradients, 0);
    Rounded weights = rounded(scores.strips[0]);
#pragma unroll
    for (int i = 0; i < keys / 4; ++i) weights.pairs[i] &= kept.pairs[i];
    store(shared_.weights, weights, 0);

    if (arguments_.problem.d_bias.data != nullptr) add_to_bias(gradients, corner);
    if (options_.softcap != 0) pass_through_cap(gradients, products.strips[0]);
    store(shared_.d_products, rounded(gradients), 0);
  }

 private:
  static constexpr int keys = shape.scores.columns;
  using Sums = PatchSums<shape.scores>;
  using Strip = cuda::Sums<keys>;
  using Rounded = cuda::Operand<Element, keys>;

  // a transpose(b)
  __device__ __forceinline__ Sums product(const typename Shared<shape>::ByQuery& a,
                                          const typename Shared<shape>::ByKey& b) const {
    Sums sums;
    sums.clear();
    sums.template add_product<Element, Side::as_is, Side::transposed>(a, b, origin_);
    return sums;
  }

  __device__ __forceinline__ void hide_outside_band(Sums& scores) const {
    const KeyTile& tile = shared_.work.tile;
#pragma unroll
    for (int strip = 0; strip < Sums::count; ++strip) {
      mask(scores.strips[strip], tile.band.from(step_.query + first_row(strip)),
           tile.first_key + origin_.column);
    }
  }

  // Turns scores into weights, and the weights' gradients into the scores'.
  __device__ __forceinline__ void weigh_and_differentiate(Strip& scores, Strip& gradients,
                                                          int strip) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const RowTerms terms = shared_.terms[first_row(strip) + cuda::fragment_row(row)];
      const float offset = terms.shift * std::numbers::log2e_v<float>;
#pragma unroll
      for (int i = 0; i < Strip::per_row; ++i) {
        scores(row, i) =
            __saturatef(fast_exp2(fmaf(scores(row, i), arguments_.scales.softmax, -offset)));
        gradients(row, i) = d_score(scores(row, i), gradients(row, i), terms.delta);
      }
    }
  }

  // Applies dropout to the weights' gradients. The result has all bits set for what is kept.
  __device__ __forceinline__ Rounded drop_gradients(Strip& gradients, Corner corner) const {
    const Dropout& dropout = options_.dropout;
    Rounded kept;
#pragma unroll
    for (uint32_t& pair : kept.pairs) pair = ~0U;
    if (!dropout) return kept;

    if (dropout.k_offset % Dropout::span == 0) {
      drop(kept, dropout, corner);
    } else {
      drop_singly(kept, dropout, corner);
    }
#pragma unroll
    for (int i = 0; i < keys / 2; ++i) {
      const bool keeps = (kept.pairs[i / 2] & 1U << i % 2 * 16) != 0;
      gradients.values[i] = keeps ? gradients.values[i] * dropout.factor : 0;
    }
    return kept;
  }

  __device__ __forceinline__ void add_to_bias(Strip& d_scores, Corner corner) const {
    const ScoreGradient& bias = arguments_.problem.d_bias;
    const KeyTile& tile = shared_.work.tile;
    const int64_t stride = cuda::unhoisted(bias.key_stride);
    const int key = corner.key + 2 * cuda::lane_in_quad();
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const int query = corner.query + cuda::fragment_row(row);
      const int columns = query < tile.query_end ? tile.key_end - key : 0;
      float* const first = bias.at(corner.sequence, corner.head, query, key);
#pragma unroll
      for (int i = 0; i < Strip::per_row; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < columns) add_to_global(first + column * stride, d_scores(row, i));
      }
    }
  }

  __device__ __forceinline__ void pass_through_cap(Strip& gradients, const Strip& products) const {
#pragma unroll
    for (int i = 0; i < keys / 2; ++i) {
      gradients.values[i] *=
          softcap_slope(fast_tanh(products.values[i] * arguments_.scales.before_tanh));
    }
  }

  __device__ __forceinline__ static Rounded rounded(const Strip& values) {
    Rounded result;
    result.round_from(values);
    return result;
  }

  __device__ __forceinline__ void store(typename Shared<shape>::ByScore& tile,
                                        const Rounded& values, int strip) const {
    store_strip(tile, values, {first_row(strip), origin_.column});
  }

  // Of a strip, in the step's tile.
  __device__ __forceinline__ int first_row(int strip) const {
    return origin_.row + strip * cuda::fragment_rows;
  }

  const Arguments& arguments_;
  const ScoreOptions& options_;
  Shared<shape>& shared_;
  const Step step_;
  const Origin origin_;
};

}  // namespace treadle::attention::backward::sm80
