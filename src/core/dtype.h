// The element types that the library reads or writes.
#pragma once

#include <cstdint>
#include <string>

#include "core/integer.h"

namespace treadle {

enum class DType : uint8_t { float16, bfloat16, float32, int32 };

TREADLE_HOST_DEVICE constexpr int size_of(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 ? 2 : 4;
}

void append(std::string& message, DType dtype);

}  // namespace treadle
