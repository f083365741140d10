// Attention's weights on the CPU. A task scores a few queries against each key in turn.
#include <algorithm>
#include <array>
#include <span>

#include "attention/probs/kernels.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace treadle::attention::probs::TREADLE_ISA {
namespace {

using cpu::lanes;

constexpr int task_rows = 8;

// A row of q or k, followed by zeros up to a whole vector.
using Channels = std::array<float, max_head_dim>;

void read_row(const attention::Problem& call, const View& view, int64_t offset, Channels& row) {
  const auto* source = static_cast<const std::byte*>(view.data) + offset * size_of(call.dtype);
  cpu::read_floats(call.dtype, source, view.channel_stride, call.head_dim, row.data());
}

float dot(const Channels& q, const Channels& k, int head_dim) {
  cpu::Vec sums{};
  for (int at = 0; at < head_dim; at += lanes) {
    sums = cpu::fma(cpu::load(&q[at]), cpu::load(&k[at]), sums);
  }
  return cpu::reduce_add(sums);
}

// Fills in what the band shows. `scores` has a row of `problem.keys` for each of `queries`.
void score_rows(const Problem& problem, const Head& head, Rows queries, float* scores) {
  const attention::Problem& call = problem.call;
  const int live = std::min(queries.count, head.sequence().queries.count - queries.first);
  if (live <= 0) return;
  std::array<Channels, task_rows> q{};
  Channels k{};
  for (int row = 0; row < live; ++row) {
    read_row(call, call.q, head.q_row(queries.first + row), q[row]);
  }
  const Band band = head.sequence().band.from(queries.first);
  for (int key = band.key_begin(0); key < band.key_end(live - 1); ++key) {
    read_row(call, call.k, head.k_row(key), k);
    for (int row = 0; row < live; ++row) {
      scores[int64_t{row} * problem.keys + key] =
          head.score(dot(q[row], k, call.head_dim), queries.first + row, key);
    }
  }
}

void turn_into_weights(const Head& head, int query, std::span<float> row) {
  float maximum = -INFINITY;
  for (const float score : row) maximum = std::max(maximum, score);
  double sum = 0;  // a float would stop growing in a long row
  for (float& score : row) {
    score = head.exponential(score, maximum);
    sum += score;
  }
  const float factor = head.factor(maximum, static_cast<float>(sum));
  for (int key = 0; key < std::ssize(row); ++key) {
    row[key] = head.weight(row[key], factor, query, key);
  }
}

void write_rows(const Problem& problem, const Head& head, Rows queries) {
  const attention::Problem& call = problem.call;
  const int64_t count = int64_t{queries.count} * problem.keys;
  const cpu::Scratch<float> scores(count);
  std::fill_n(scores.data(), count, -INFINITY);
  score_rows(problem, head, queries, scores.data());
  for (int row = 0; row < queries.count; ++row) {
    const std::span weights(&scores[int64_t{row} * problem.keys], problem.keys);
    turn_into_weights(head, queries.first + row, weights);
    const int64_t start = head.out_row(queries.first + row) * size_of(call.out_dtype);
    cpu::write_floats(call.out_dtype, static_cast<std::byte*>(call.out.data) + start,
                      call.out.channel_stride, problem.keys, weights.data());
  }
}

void run(const Problem& problem, const Launch& launch) {
  constexpr double nanoseconds_per_weight = 10;
  const attention::Problem& call = problem.call;
  const int64_t tiles = ceil_div(problem.queries, task_rows);
  const int64_t tasks = tiles * call.heads * call.batch;
  const int threads =
      cpu::threads_for(launch.device(), nanoseconds_per_weight * task_rows * problem.keys *
                                            static_cast<double>(tasks));
  cpu::parallel_for(threads, tasks, [&](int64_t task) {
    const Head head(call, static_cast<int>(task / tiles / call.heads),
                    static_cast<int>(task / tiles % call.heads));
    const int first = static_cast<int>(task % tiles) * task_rows;
    write_rows(problem, head, {first, std::min(task_rows, problem.queries - first)});
  });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::attention::probs::TREADLE_ISA
