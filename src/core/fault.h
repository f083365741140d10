// What can be wrong with indices in device memory, which only a kernel can read.
#pragma once

#include <cstdint>

namespace treadle {

enum class Fault : int32_t {
  none,
  bad_offsets,
  bad_lengths,
  short_mask,
  bad_positions,
  bad_pages,
  bad_slots
};

}  // namespace treadle
