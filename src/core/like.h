// The check of a tensor that must match another, as a gradient must its input.
#pragma once

#include "core/tensor.h"

namespace treadle {

inline void require_like(const Tensor& tensor, const Tensor& like) {
  require_same_dtype(tensor, like);
  require_shape(tensor, like.sizes());
}

}  // namespace treadle
