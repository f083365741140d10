// The arguments of the decoding kernel and of the one that merges its parts.
#pragma once

#include "attention/decode/plan.h"
#include "core/fault.h"

namespace treadle::attention::decode {

struct Arguments {
  __device__ __forceinline__ const Problem& problem() const { return division.problem(); }

  Division division;
  Plan plan;
  Parts parts;
  float score_scale;    // applied to q . k at once
  float softmax_scale;  // the rest of the scale: positive, and times log2(e)
  Fault* fault;
};

}  // namespace treadle::attention::decode
