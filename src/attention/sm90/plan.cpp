#include "attention/sm90/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/decode/plan.h"
#include "attention/options.h"
#include "attention/sm90/queue.h"

namespace treadle::attention::sm90 {
namespace {

using cuda::sm90::RowMap;

constexpr int channels_per_chunk = 8;

RowMap::Tensor tensor_of(const Problem& problem, const View& view, int rows, int heads,
                         int channels) {
  return {.data = view.data,
          .batch = {problem.packed ? 1 : problem.batch, view.batch_stride},
          .row = {rows, view.row_stride},
          .head = {heads, view.head_stride},
          .channels = channels,
          .ragged = problem.has_lengths()};
}

RowMap::Tensor cache_of(const Problem& problem, const View& view, int channels) {
  RowMap::Tensor tensor = tensor_of(problem, view, problem.keys.rows, problem.kv_heads, channels);
  if (const PageTable& table = problem.page_table) {
    tensor.batch.size = table.pages;
    tensor.row.size = table.page_size;
  }
  return tensor;
}

const char* refuse_plain(const Problem& problem) {
  if (problem.scale < std::numeric_limits<float>::min()) return "needs a positive scale";
  return refuse_options_but(problem, {Option::window, Option::offsets, Option::q_lengths,
                                      Option::kv_lengths, Option::kv_starts, Option::sinks});
}

const char* refuse_general(const Problem& problem) {
  if (problem.out_dtype != problem.dtype && problem.out_dtype != DType::float32) {
    return "needs out_dtype to be q's or float32";
  }
  const Dropout& dropout = problem.scores.dropout;
  if (dropout && problem.kv_starts) return "does not take dropout together with kv_starts";
  if (dropout && dropout.k_offset % Dropout::span != 0) {
    return "needs k_offset to be a multiple of 32 for dropout";
  }
  return nullptr;
}

const char* refuse_tensors(const Problem& problem, int head_dim, int value_dim) {
  if (problem.dtype == DType::float32) return "needs float16 or bfloat16";
  if (problem.head_dim > head_dim || problem.value_dim > value_dim) {
    return "needs head sizes up to those in its name";
  }
  if (problem.head_dim % channels_per_chunk != 0 || problem.value_dim % channels_per_chunk != 0) {
    return "needs head sizes that are multiples of 8";
  }
  if (problem.keys.rows == 0 || (problem.page_table && problem.page_table.pages == 0)) {
    return "needs k to have a token";
  }
  for (const View* view : {&problem.q, &problem.k, &problem.v, &problem.out}) {
    if (view->channel_stride != 1) return "needs a dense last axis";
  }
  const Tensors tensors(problem);
  for (const RowMap::Tensor* tensor : {&tensors.q, &tensors.k, &tensors.v, &tensors.out}) {
    if (const char* reason = RowMap::refuse(*tensor)) return reason;
  }
  const int most_tiles = std::numeric_limits<int>::max() / std::max(problem.heads, 1);
  if (Schedule::most_tiles(problem, consumer_rows) > most_tiles) {
    return "needs fewer than 2^31 tiles of 64 queries";
  }
  return nullptr;
}

}  // namespace

Tensors::Tensors(const Problem& problem)
    : q(tensor_of(problem, problem.q, problem.queries.rows, problem.heads, problem.head_dim)),
      k(cache_of(problem, problem.k, problem.head_dim)),
      v(cache_of(problem, problem.v, problem.value_dim)),
      out(tensor_of(problem, problem.out, problem.queries.rows, problem.heads, problem.value_dim)) {
}

const char* refuse(const Problem& problem, int head_dim, int value_dim, bool is_general) {
  if (const char* reason = refuse_options(
          problem, {Option::page_table, Option::quantized, Option::batch_invariant})) {
    return reason;
  }
  if (const char* reason = is_general ? refuse_general(problem) : refuse_plain(problem)) {
    return reason;
  }
  return refuse_tensors(problem, head_dim, value_dim);
}

const char* refuse_mixed(const Problem& problem, const Device& device, int head_dim) {
  if (const char* reason = refuse_options(problem, {Option::quantized})) return reason;
  if (problem.kv_starts && (problem.page_table || problem.batch_invariant)) {
    return "does not take kv_starts together with page_table or batch_invariant";
  }
  if (const char* reason = refuse_general(problem)) return reason;
  if (const char* reason = refuse_tensors(problem, head_dim, head_dim)) return reason;
  return decode::refuse(problem, device, {head_dim});
}

bool mixing_pays(const Problem& problem) {
  if (problem.queries.rows <= decode::few_queries) return false;
  if (problem.page_table || problem.batch_invariant) return true;

  // Keys far outnumber queries only where many of them come from earlier steps.
  const int64_t sequences = problem.batch;
  return problem.packed && problem.keys.rows / 4 >= problem.queries.rows &&
         problem.keys.rows > decode::few_keys * sequences &&
         problem.queries.rows <= 128 * sequences;
}

bool tall_tiles_pay(const Problem& problem, const Device& device, int consumers) {
  const int mean_length = problem.queries.rows / (problem.packed ? std::max(problem.batch, 1) : 1);
  const int busy_consumers = ceil_div(mean_length, consumer_rows);
  const int tiles_per_head = ceil_div(busy_consumers, consumers);
  if (busy_consumers < 0.75 * tiles_per_head * consumers) return false;

  // Under a causal mask the longest tile, twice the mean, must not outlast the rest by much.
  // Without one, the last round of equal tiles must be nearly full, or one of many.
  const double rounds =
      1.0 * problem.batch * problem.heads * tiles_per_head / device.multiprocessors;
  if (problem.masking.right != Masking::open) return rounds >= 1.5;
  return rounds >= 4 || rounds >= 0.85 * std::ceil(rounds);
}

size_t workspace_bytes(const Problem& problem, const Device& device) {
  const int64_t slots = Schedule::most_tiles(problem, consumer_rows);
  if (problem.has_lengths()) return Queue::bytes(slots);
  return slots * problem.heads > device.multiprocessors ? Queue::bytes(0) : 0;
}

}  // namespace treadle::attention::sm90
