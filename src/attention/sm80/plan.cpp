#include "attention/sm80/plan.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "attention/alignment.h"
#include "attention/cuda/slots.h"
#include "attention/options.h"
#include "cuda/swizzle.h"

namespace treadle::attention::sm80 {
namespace {

using enum Option;

constexpr int shortest_tile = 32;

// Tiles average half of the longest, so two rounds of them outlast one that began just before.
constexpr int closing_rounds = 2;

unsigned interleaved_heads(const Problem& problem, int64_t slots, int resident) {
  if (problem.masking.right == Masking::open) return 1;
  const int64_t slots_per_sequence = ceil_div(slots, std::max(problem.batch, 1));
  return static_cast<unsigned>(
      std::min<int64_t>(ceil_div(closing_rounds * resident, slots_per_sequence), problem.heads));
}

const char* refuse_unless_plain(const Problem& problem) {
  if (const char* reason =
          refuse_options_but(problem, {window, offsets, q_lengths, kv_lengths, kv_starts, sinks}))
    return reason;
  if (problem.scale < std::numeric_limits<float>::min()) return "needs a positive scale";
  if (const InChunks chunks(problem); !(chunks.q && chunks.k && chunks.v && chunks.out)) {
    return "needs dense rows of whole, aligned 16-byte chunks, under 2^31 elements apart";
  }
  return nullptr;
}

}  // namespace

Jobs::Jobs(const Problem& problem, int64_t slots, int slabs, int resident)
    : slots_(static_cast<unsigned>(slots)),
      slabs_(slabs),
      interleaved_(interleaved_heads(problem, slots, resident)),
      in_turn_(problem.heads - interleaved_) {}

bool is_in_chunks(const View& view, int channels) {
  return std::in_range<int>(view.row_stride) &&
         is_in_words(view, 2, channels, 2 * cuda::chunk_columns);
}

InChunks::InChunks(const Problem& problem)
    : q(is_in_chunks(problem.q, problem.head_dim)),
      k(is_in_chunks(problem.k, problem.head_dim)),
      v(is_in_chunks(problem.v, problem.value_dim)),
      out(is_in_chunks(problem.out, problem.value_dim) && problem.out_dtype == problem.dtype) {}

const char* refuse(const Problem& problem, const Device& device, const Shape& shape) {
  if (const char* reason = refuse_options(problem, {page_table, quantized, batch_invariant})) {
    return reason;
  }
  if (problem.dtype == DType::float32) return "needs float16 or bfloat16";
  if (problem.head_dim > shape.head_dim ||
      problem.value_dim > (shape.general ? shape.head_dim : shape.value_dim)) {
    return "needs head sizes up to those in its name";
  }
  if (!shape.is_built_for(device.code_version, problem.dtype)) {
    return "needs code for sm_80 or later, except for float16 with head sizes up to 128";
  }
  const int64_t slabs = ceil_div(problem.value_dim, shape.value_dim);
  const int64_t most_slots = std::numeric_limits<int>::max() / slabs / std::max(problem.heads, 1);
  if (Slots<shortest_tile>(problem).count() > most_slots) {
    return "needs fewer than 2^31 tiles of 32 queries";
  }
  return shape.general ? nullptr : refuse_unless_plain(problem);
}

}  // namespace treadle::attention::sm80
