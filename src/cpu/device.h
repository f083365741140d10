// Describes the processor that the program runs on.
#pragma once

#include "core/device.h"

namespace treadle::cpu {

Device describe_device(int threads);

// How many threads a call on this device would use now.
int thread_count(const Device& device);

}  // namespace treadle::cpu
