// Serves a batch of prefills and decodes, paged or not: the long sequences with a general Hopper
// kernel, and then the short ones with a decoding kernel. Which takes a sequence follows from its
// own length alone.
#pragma once

#include <algorithm>

#include "attention/decode/rows.h"
#include "attention/sm90/forward.cuh"

namespace treadle::attention::sm90 {

template <class Variant>
constexpr Kernel<Problem> mixed_row(const char* name) {
  constexpr int head_dim = Variant::shape.head_dim;
  return {.name = name,
          .target = Target::sm90,
          .refuse = [](const Problem& problem,
                       const Device& device) { return refuse_mixed(problem, device, head_dim); },
          .suits = [](const Problem& problem, const Device&) { return mixing_pays(problem); },
          .workspace =
              [](const Problem& problem, const Device& device) {
                return std::max(workspace_bytes(problem, device),
                                decode::Parts::bytes(problem, device, {head_dim}));
              },
          .run =
              [](const Problem& problem, const Launch& launch) {
                const bool may_be_long = problem.queries.rows > decode::few_queries;
                if (may_be_long) launch_forward<Variant>(problem, launch, decode::few_queries);
                if (!may_be_long || problem.packed || problem.q_lengths) {
                  decode::run_short_sequences(problem, launch, {head_dim});
                }
              }};
}

}  // namespace treadle::attention::sm90
