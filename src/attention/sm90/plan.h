// What the Hopper kernels accept and need, decided on the host.
#pragma once

#include <cstddef>

#include "attention/problem.h"
#include "core/device.h"
#include "cuda/sm90/row_map.h"

namespace treadle::attention::sm90 {

// A problem's tensors as TMA sees them.
struct Tensors {
  explicit Tensors(const Problem& problem);

  cuda::sm90::RowMap::Tensor q, k, v, out;
};

// Why a kernel for head sizes up to these cannot serve the problem, or null if it can.
const char* refuse(const Problem& problem, int head_dim, int value_dim, bool is_general);

// The same for a general kernel that shares the batch with a decoding kernel.
const char* refuse_mixed(const Problem& problem, const Device& device, int head_dim);

// Whether the batch may hold prefills, and needs a decoding kernel too or what only the pair
// offers.
bool mixing_pays(const Problem& problem);

// Tall tiles read keys less often and hide the softmax better, but leave consumers idle on short
// sequences, and multiprocessors idle on small problems.
bool tall_tiles_pay(const Problem& problem, const Device& device, int consumers);

// The same for every kernel, so that it never shrinks when a larger problem gets another one.
size_t workspace_bytes(const Problem& problem, const Device& device);

}  // namespace treadle::attention::sm90
