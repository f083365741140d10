// `linear` and `gated_linear` on quantized weights, for the entry points in abi/linear.cpp.
#pragma once

#include "core/operation.h"
#include "quantized/problem.h"

namespace treadle::quantized {

extern const Operation<treadle_linear_args, Problem> linear;
extern const Operation<treadle_gated_linear_args, Problem> gated_linear;

}  // namespace treadle::quantized
