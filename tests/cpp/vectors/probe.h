// One instruction set's vector functions over plain arrays, so that the tests need no such code.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "core/dtype.h"

namespace treadle::test {

struct Probe {
  const char* name;
  Target target;
  int lanes;

  // Of whole vectors, in place.
  void (*exp)(float* values, int64_t count);
  void (*exp2)(float* values, int64_t count);
  void (*tanh)(float* values, int64_t count);

  // Of `lanes` rows of `lanes` floats, in place. The sums replace the first row.
  void (*transpose)(float* rows);
  void (*reduce_add_each)(float* rows);

  void (*read_floats)(DType, const void* source, int64_t stride, int64_t count, float* floats);
  void (*write_floats)(DType, void* destination, int64_t stride, int64_t count, const float*);
};

}  // namespace treadle::test
