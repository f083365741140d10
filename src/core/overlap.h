// Whether strided views share memory. Exact, so interleaved views (fused QKV) count as disjoint.
#pragma once

#include <initializer_list>

#include "core/tensor.h"

namespace treadle {

// Both answer true for layouts so tangled that a bounded search cannot tell.
bool overlaps(const Tensor& first, const Tensor& second);
bool overlaps_itself(const Tensor& tensor);

// The same elements in the same order, as an in-place call passes them.
bool is_same_view(const Tensor& first, const Tensor& second);

// Refuses an output that overlaps itself or any of `others`, of which absent ones are skipped.
void require_no_overlap(const Tensor& output, std::initializer_list<const Tensor*> others);

}  // namespace treadle
