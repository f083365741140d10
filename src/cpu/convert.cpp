#include "cpu/convert.h"

#include <algorithm>

#include "cpu/memory.h"

namespace treadle::cpu::inline TREADLE_ISA {

void read_floats(DType dtype, const void* source, int64_t stride, int64_t count, float* floats) {
  with_element(dtype, [=]<class Element>(Element) {
    const auto* elements = static_cast<const Element*>(source);
    int64_t at = 0;
    for (; stride == 1 && at + lanes <= count; at += lanes) store(floats + at, load(elements + at));
    for (; at < count; at += lanes) {
      const auto part = static_cast<int>(std::min<int64_t>(lanes, count - at));
      const Element* first = elements + at * stride;
      const Vec v = stride == 1 ? load_first(first, part) : load_strided(first, stride, part);
      store_first(floats + at, v, part);
    }
  });
}

void write_floats(DType dtype, void* destination, int64_t stride, int64_t count,
                  const float* floats) {
  with_element(dtype, [=]<class Element>(Element) {
    auto* elements = static_cast<Element*>(destination);
    int64_t at = 0;
    for (; stride == 1 && at + lanes <= count; at += lanes) store(elements + at, load(floats + at));
    for (; at < count; at += lanes) {
      const auto part = static_cast<int>(std::min<int64_t>(lanes, count - at));
      Element* first = elements + at * stride;
      const Vec v = load_first(floats + at, part);
      stride == 1 ? store_first(first, v, part) : store_strided(first, stride, v, part);
    }
  });
}

}  // namespace treadle::cpu::inline TREADLE_ISA
