// Where the entry points of `linear` and `gated_linear` send a call that has quantized weights.
#pragma once

#include "treadle/treadle.h"

namespace treadle::quantized {

// These take any pointer that a caller may give.
bool has_weights(const treadle_linear_args* args);
bool has_weights(const treadle_gated_linear_args* args);

treadle_status plan(treadle_context* context, const treadle_linear_args* args, treadle_plan* plan);
treadle_status plan(treadle_context* context, const treadle_gated_linear_args* args,
                    treadle_plan* plan);

treadle_status run(treadle_context* context, const treadle_linear_args* args,
                   const treadle_launch* launch);
treadle_status run(treadle_context* context, const treadle_gated_linear_args* args,
                   const treadle_launch* launch);

}  // namespace treadle::quantized
