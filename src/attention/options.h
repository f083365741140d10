// Lets a kernel say which options it honours, and refuse the others by name.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "attention/problem.h"

namespace treadle::attention {

// Causal masks, alignment and packing are not among them: every kernel honours those.
enum class Option : uint8_t {
  window,
  offsets,  // q_offset and k_offset
  q_lengths,
  kv_lengths,
  kv_starts,
  softcap,
  alibi_slopes,
  bias,
  mask,
  block_mask,
  dropout,
  sinks,
  out_dtype,
  page_table,
  quantized,  // k or v
  batch_invariant,
};

// Names the first option that the problem uses and `honoured` lacks. Null if there is none.
const char* refuse_options_but(const Problem& problem, std::initializer_list<Option> honoured);

// The same for a kernel that honours all but `lacking`.
const char* refuse_options(const Problem& problem, std::initializer_list<Option> lacking);

}  // namespace treadle::attention
