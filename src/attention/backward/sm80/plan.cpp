#include "attention/backward/sm80/plan.h"

#include <algorithm>
#include <limits>

#include "attention/options.h"
#include "attention/sm80/plan.h"

namespace treadle::attention::backward::sm80 {
namespace {

using attention::sm80::is_in_chunks;
using enum Option;

constexpr int shortest_tile = 32;

// Where tiles differ in length, a bundle fills the GPU twice, so that its shortest tiles end with
// its longest. In a deterministic call each tile also starts a little after the one before it in
// its sequence, and a bundle gives that time.
unsigned heads_in_bundle(const Problem& problem, int64_t slots, int resident) {
  constexpr int64_t rounds = 2;
  const attention::Problem& forward = problem.forward;
  if (forward.masking.right == Masking::open && !problem.deterministic) return 1;
  const int64_t slots_per_sequence = ceil_div(slots, forward.batch);
  return static_cast<unsigned>(
      std::clamp<int64_t>(rounds * resident / slots_per_sequence, 1, forward.kv_heads));
}

const char* refuse_unless_plain(const Problem& problem) {
  if (const char* reason = refuse_options_but(
          problem.forward, {window, offsets, q_lengths, kv_lengths, kv_starts, sinks})) {
    return reason;
  }
  if (problem.forward.scale < std::numeric_limits<float>::min()) return "needs a positive scale";
  if (const InChunks in(problem); !(in.q && in.k && in.v && in.d_out && in.dk && in.dv)) {
    return "needs dense rows of whole, aligned 16-byte chunks, under 2^31 elements apart";
  }
  return nullptr;
}

}  // namespace

Jobs::Jobs(const Problem& problem, int64_t slots, int resident)
    : slots_(static_cast<unsigned>(slots)),
      heads_(problem.forward.kv_heads),
      bundle_(heads_in_bundle(problem, slots, resident)) {}

InChunks::InChunks(const Problem& problem)
    : q(is_in_chunks(problem.forward.q, problem.forward.head_dim)),
      k(is_in_chunks(problem.forward.k, problem.forward.head_dim)),
      v(is_in_chunks(problem.forward.v, problem.forward.value_dim)),
      d_out(is_in_chunks(problem.d_out, problem.forward.value_dim)),
      dk(is_in_chunks(problem.dk, problem.forward.head_dim)),
      dv(is_in_chunks(problem.dv, problem.forward.value_dim)) {}

bool needs_ordered_d_bias(const Problem& problem) {
  const attention::Problem& forward = problem.forward;
  const ScoreGradient& bias = problem.d_bias;
  const auto is_shared = [](int size, int sharers) { return size == 1 && sharers > 1; };
  return problem.deterministic && bias &&
         (is_shared(bias.batch, forward.batch) || is_shared(bias.heads, forward.heads) ||
          is_shared(bias.queries, forward.queries.rows) || is_shared(bias.keys, forward.keys.rows));
}

const char* refuse(const Problem& problem, const Device& device, const Shape& shape) {
  constexpr int64_t most = std::numeric_limits<int>::max() / 2;
  const attention::Problem& forward = problem.forward;
  if (device.code_version < 80) return "needs code for sm_80 or later";
  if (!problem.has_scores()) return "needs queries and keys";
  if (forward.dtype == DType::float32) return "needs float16 or bfloat16";
  if (const char* reason = refuse_options(forward, {out_dtype})) return reason;
  if (std::max(forward.head_dim, forward.value_dim) > shape.head_dim) {
    return "needs head sizes up to that in its name";
  }
  if (KeySlots<shortest_tile>(forward).count() > most / forward.kv_heads ||
      ceil_div(forward.queries.rows, shortest_tile) > most / forward.group_size()) {
    return "needs fewer than 2^30 tiles of 32 keys, or of a group's queries";
  }
  return shape.general ? nullptr : refuse_unless_plain(problem);
}

}  // namespace treadle::attention::backward::sm80
