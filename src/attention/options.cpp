#include "attention/options.h"

#include <algorithm>

namespace treadle::attention {

const char* refuse_options_but(const Problem& problem, std::initializer_list<Option> honoured) {
  const auto lacks = [&](Option option) {
    return std::ranges::find(honoured, option) == honoured.end();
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
  return nullptr;
}

}  // namespace treadle::attention
