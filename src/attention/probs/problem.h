// A valid call of `attention_probs`, and what its kernels share of one row's arithmetic.
#pragma once

#include <cmath>

#include "attention/problem.h"

namespace treadle::attention::probs {

// Kernels write all of `out`: zero for hidden and dropped weights, and outside each sequence.
struct Problem {
  attention::Problem
      call;         // its v and lse mean nothing, and the channels of its `out` are the keys
  int queries = 0;  // out's last two sizes, which no sequence without a fault exceeds
  int keys = 0;

  constexpr bool empty() const {
    return call.batch == 0 || call.heads == 0 || queries == 0 || keys == 0;
  }
};

// One head of one sequence. Queries and keys count from the sequence's first.
class Head {
 public:
  TREADLE_HOST_DEVICE Head(const attention::Problem& call, int batch, int head)
      : call_(&call),
        sequence_(call.sequence(batch)),
        batch_(batch),
        head_(head),
        stretch_(call.scores.any() || call.scale == 0 ? 1 : fabsf(call.scale)),
        scale_(call.scale / stretch_) {}

  TREADLE_HOST_DEVICE const Sequence& sequence() const { return sequence_; }

  // Offsets of rows, in elements.
  TREADLE_HOST_DEVICE int64_t q_row(int query) const {
    return call_->q.index(batch_, sequence_.queries.first + query, head_);
  }
  TREADLE_HOST_DEVICE int64_t k_row(int key) const {
    return call_->k.index(batch_, sequence_.keys.first + key, head_ / call_->group_size());
  }
  TREADLE_HOST_DEVICE int64_t out_row(int query) const {
    return call_->out.index(batch_, query, head_);
  }

  // From q . k. It is -inf if the key is hidden, or if either lies outside the sequence.
  TREADLE_HOST_DEVICE float score(float product, int query, int key) const {
    const Band& band = sequence_.band;
    if (query >= sequence_.queries.count || key < band.key_begin(query) ||
        key >= band.key_end(query)) {
      return -INFINITY;
    }
    return call_->scores.apply(scale_ * product, batch_, head_, query, key, sequence_.diagonal);
  }

  TREADLE_HOST_DEVICE float exponential(float score, float maximum) const {
    return score == -INFINITY ? 0 : expf((score - maximum) * stretch_);
  }

  // What turns a row's exponentials into weights.
  TREADLE_HOST_DEVICE float factor(float maximum, float sum) const {
    const RowTotal total(maximum * stretch_, sum, call_->sink(batch_, head_));
    return total.factor * call_->scores.dropout.factor;
  }

  TREADLE_HOST_DEVICE float weight(float exponential, float factor, int query, int key) const {
    const Dropout& dropout = call_->scores.dropout;
    if (exponential == 0) return 0;
    const bool kept = !dropout || dropout.keeps(dropout.seed(), batch_, head_,
                                                query + dropout.q_offset, key + dropout.k_offset);
    return kept ? exponential * factor : 0;
  }

 private:
  const attention::Problem* call_;
  Sequence sequence_;
  int batch_;
  int head_;

  // The call's scale is their product. Unless an option needs scaled scores, its magnitude is
  // applied after the row's maximum has been subtracted, so that it overflows no score.
  float stretch_;
  float scale_;
};

}  // namespace treadle::attention::probs
