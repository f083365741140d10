// Attention on the CPU: schedules the tiles, runs them, and merges split keys.
#include <algorithm>
#include <array>
#include <cmath>

#include "attention/cpu/few_rows.h"
#include "attention/cpu/many_rows.h"
#include "attention/cpu/schedule.h"
#include "attention/cpu/task.h"
#include "cpu/kernel_rows.h"
#include "cpu/threads.h"

namespace treadle::attention::TREADLE_ISA {
namespace {

// The two sum in different orders, so a long sequence's short last tile must not change sides.
void attend(const Task& task) {
  if (task.tile.first_row + task.tile.rows > most_few_rows) return ManyRows(task).run();
  if (task.tile.rows > 1) return FewRows<4>(task).run();
  FewRows<1>(task).run();
}

void merge(const Problem& problem, const CpuSplit& split, int kv_head, const Partials& partials) {
  const CpuTile whole{.sequence = split.sequence, .rows = split.rows};
  const Task task(problem, whole, kv_head, partials);
  for (int row = 0; row < split.rows; ++row) {
    const int64_t first = split.first_partial + row;
    const int64_t end = first + int64_t{split.parts} * split.rows;
    float maximum = partials.maximum(first);
    for (int64_t part = first; part < end; part += split.rows) {
      maximum = std::max(maximum, partials.maximum(part));
    }
    std::array<float, max_head_dim> sums{};
    float sum = 0;
    for (int64_t part = first; part < end; part += split.rows) {
      const Vec weight = task.scale.weight(splat(partials.maximum(part) - maximum));
      sum += weight[0] * partials.sum(part);
      for (int at = 0; at < problem.value_dim; at += lanes) {
        store(&sums[at], fma(weight, load(partials.sums(part) + at), load(&sums[at])));
      }
    }
    task.finish(row, sums.data(), maximum, sum);
  }
}

// For rows that belong to no sequence.
void clear_rows(const Problem& problem, int batch, int begin, int end) {
  static constexpr std::array<float, max_head_dim> zeros{};
  for (int row = begin; row < end; ++row) {
    for (int head = 0; head < problem.heads; ++head) {
      write_floats(problem.out_dtype, address_in(problem.out, problem.out_dtype, batch, row, head),
                   problem.out.channel_stride, problem.value_dim, zeros.data());
      if (problem.lse.data != nullptr) *problem.lse.at<float>(batch, row, head) = -INFINITY;
    }
  }
}

void run(const Problem& problem, const Launch& launch) {
  const int threads = threads_for(launch.device(), estimate_nanoseconds(problem));
  const CpuSchedule schedule = schedule_for_cpu(problem, panel_rows, threads);
  const int64_t partial_floats = schedule.partials * Partials::floats_each(problem);
  const Scratch<float> partials(problem.kv_heads * partial_floats);

  const auto for_each_head_of = [&](const auto& items, int team, const auto& body) {
    parallel_for(team, std::ssize(items) * problem.kv_heads, [&](int64_t index) {
      const auto kv_head = static_cast<int>(index % problem.kv_heads);
      body(items[index / problem.kv_heads], kv_head,
           Partials(problem, partials.data() + kv_head * partial_floats));
    });
  };
  for_each_head_of(schedule.tiles, threads, [&](const CpuTile& tile, int kv_head, Partials parts) {
    attend(Task(problem, tile, kv_head, parts));
  });
  const double merge_nanoseconds = 0.25 * problem.kv_heads * static_cast<double>(partial_floats);
  for_each_head_of(schedule.splits, threads_for(launch.device(), merge_nanoseconds),
                   [&](const CpuSplit& split, int kv_head, Partials parts) {
                     merge(problem, split, kv_head, parts);
                   });

  if (problem.q_lengths) {
    parallel_for(threads, problem.batch, [&](int64_t index) {
      const Sequence sequence = problem.sequence(static_cast<int>(index));
      const int end = sequence.queries.first + sequence.queries.count;
      clear_rows(problem, static_cast<int>(index), end, end + sequence.padding);
    });
  }
  if (!problem.packed) return;
  clear_rows(problem, 0, 0, problem.queries.offset(0));
  clear_rows(problem, 0, problem.queries.offset(problem.batch), problem.queries.rows);
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(tiled, .run = run);

}  // namespace treadle::attention::TREADLE_ISA
