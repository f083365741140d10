// Describes the processor that the program runs on.
#pragma once

#include "core/device.h"

namespace treadle::cpu {

Device describe_device(int threads);

}  // namespace treadle::cpu
