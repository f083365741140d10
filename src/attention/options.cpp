#include "attention/options.h"

#include <algorithm>

namespace treadle::attention {
namespace {

const char* refuse(const Problem& problem, std::initializer_list<Option> listed, bool are_lacking) {
  const auto lacks = [&](Option option) {
    return (std::ranges::find(listed, option) != listed.end()) == are_lacking;
  };
  const Masking& masking = problem.masking;
  const ScoreOptions& scores = problem.scores;
  const bool has_window =
      masking.left != Masking::open || (masking.right != Masking::open && masking.right != 0);
  if (has_window && lacks(Option::window)) return "does not take window";
  if (masking.shift != 0 && lacks(Option::offsets)) return "does not take q_offset or k_offset";
  if (problem.q_lengths && lacks(Option::q_lengths)) return "does not take q_lengths";
  if (problem.kv_lengths && lacks(Option::kv_lengths)) return "does not take kv_lengths";
  if (problem.kv_starts && lacks(Option::kv_starts)) return "does not take kv_starts";
  if (scores.softcap != 0 && lacks(Option::softcap)) return "does not take softcap";
  if (scores.slopes && lacks(Option::alibi_slopes)) return "does not take alibi_slopes";
  if (scores.bias && lacks(Option::bias)) return "does not take bias";
  if (scores.mask && lacks(Option::mask)) return "does not take mask";
  if (scores.block_mask && lacks(Option::block_mask)) return "does not take block_mask";
  if (scores.dropout && lacks(Option::dropout)) return "does not take dropout";
  if (problem.sinks && lacks(Option::sinks)) return "does not take sinks";
  if (problem.out_dtype != problem.dtype && lacks(Option::out_dtype)) {
    return "does not take out_dtype";
  }
  if (problem.page_table && lacks(Option::page_table)) return "does not take page_table";
  if ((problem.k_storage || problem.v_storage) && lacks(Option::quantized)) {
    return "does not take a quantized cache";
  }
  if (problem.batch_invariant && lacks(Option::batch_invariant)) return "is not batch_invariant";
  return nullptr;
}

}  // namespace

const char* refuse_options_but(const Problem& problem, std::initializer_list<Option> honoured) {
  return refuse(problem, honoured, false);
}

const char* refuse_options(const Problem& problem, std::initializer_list<Option> lacking) {
  return refuse(problem, lacking, true);
}

}  // namespace treadle::attention
