// Copies a run of a tensor's elements to or from dense floats. The dtype is a run-time value, so a
// kernel that works on such copies is compiled only once.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cpu/vector.h"

namespace treadle::cpu::inline TREADLE_ISA {

// Both touch exactly `count` elements on either side. The stride is in elements.
void read_floats(DType dtype, const void* source, int64_t stride, int64_t count, float* floats);
void write_floats(DType dtype, void* destination, int64_t stride, int64_t count,
                  const float* floats);

}  // namespace treadle::cpu::inline TREADLE_ISA
