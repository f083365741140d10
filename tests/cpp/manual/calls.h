// A typical call of each operation, in a model of Llama-3-8B's sizes, with no data.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "treadle/treadle.h"

namespace treadle::testing {

// Gives the name of the kernel that the call would run, or null if the call is refused.
using Planner = std::function<const char*(treadle_context*)>;

// By the operation and, after a comma, the kind of call, as docs/support.md names them.
std::map<std::string, Planner> typical_calls(treadle_dtype dtype, treadle_device device);

}  // namespace treadle::testing
