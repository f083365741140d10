// Whether a kernel can use wide accesses on a tensor.
#pragma once

#include <cstdint>

#include "attention/problem.h"

namespace treadle::attention {

// Whether every row is dense and made of whole, aligned words.
inline bool is_in_words(const View& view, int element_bytes, int elements, int word_bytes) {
  const int64_t steps = view.batch_stride | view.row_stride | view.head_stride | elements;
  return view.channel_stride == 1 && steps % (word_bytes / element_bytes) == 0 &&
         reinterpret_cast<uintptr_t>(view.data) % word_bytes == 0;
}

}  // namespace treadle::attention
