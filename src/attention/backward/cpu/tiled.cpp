// Attention's backward pass on the CPU: runs the tiles, and writes what they leave.
#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "attention/backward/cpu/schedule.h"
#include "attention/backward/cpu/tile.h"
#include "cpu/kernel_rows.h"
#include "cpu/threads.h"

namespace treadle::attention::backward::TREADLE_ISA {
namespace {

// Writes a unit's dk and dv, and the zeros of its dq that follow the sequence.
void finish(const Problem& problem, const Unit& unit, const KeySums& sums, int threads) {
  const attention::Problem& call = problem.forward;
  const Gradient dk = Gradient::of_k(problem);
  const Gradient dv = Gradient::of_v(problem);
  const Rows keys = call.keys.of(unit.sequence);
  const float dk_factor = Scale(call).natural(1);  // the queries have had the rest of the scale
  parallel_ranges(threads, keys.count, [&](int64_t begin, int64_t end) {
    for (auto key = static_cast<int>(begin); key < end; ++key) {
      const int row = keys.first + key;
      if (key < unit.key_begin || key >= unit.key_end) {
        for (const Gradient& each : {dk, dv}) each.clear(unit.sequence, {row, 1}, unit.kv_head, 1);
        continue;
      }
      dk.write(unit.sequence, row, unit.kv_head, reinterpret_cast<float*>(sums.dk(key)), dk_factor);
      dv.write(unit.sequence, row, unit.kv_head, reinterpret_cast<float*>(sums.dv(key)), 1);
    }
  });

  const Sequence sequence = call.sequence(unit.sequence);
  const Rows padding{sequence.queries.first + sequence.queries.count, sequence.padding};
  Gradient::of_q(problem).clear(unit.sequence, padding, unit.kv_head * call.group_size(),
                                call.group_size());
}

void run_together(const Problem& problem, std::span<const Unit> units, int threads) {
  const attention::Problem& call = problem.forward;
  const auto vectors_of = [&](const Unit& unit) {
    return (unit.key_end - unit.key_begin) * KeySums::vectors_each(call);
  };
  int64_t vectors = 0;
  for (const Unit& unit : units) vectors += vectors_of(unit);
  const Scratch<Vec> memory(vectors);
  parallel_ranges(threads, vectors, [&](int64_t begin, int64_t end) {
    std::fill(memory.data() + begin, memory.data() + end, Vec{});
  });
  std::vector<KeySums> sums;
  for (Vec* next = memory.data(); const Unit& unit : units) {
    sums.emplace_back(call, next, KeyRange{unit.key_begin, unit.key_end});
    next += vectors_of(unit);
  }

  const std::vector<UnitTile> tiles = tiles_of(problem, units, panel_rows, threads);
  std::vector<Progress> progress(tiles.size());
  parallel_for(threads, std::ssize(tiles), [&](int64_t index) {
    const auto& [tile, unit, leader] = tiles[index];
    try {
      const Task task(call, tile, units[unit].kv_head);
      TileGradients(problem, task, sums[unit])
          .run(leader != UnitTile::none ? &progress[leader] : nullptr, progress[index]);
    } catch (...) {
      progress[index].reach(Progress::finished);  // or its follower would wait forever
      throw;
    }
  });
  for (size_t unit = 0; unit < units.size(); ++unit) {
    finish(problem, units[unit], sums[unit], threads);
  }
}

void run_round(const Problem& problem, std::span<const Unit> units, const Device& device) {
  double nanoseconds = 0;
  for (const Unit& unit : units) nanoseconds += unit.nanoseconds;
  const int threads = threads_for(device, nanoseconds);
  const int64_t shared = count_shared(problem, units, threads);
  if (shared > 0) run_together(problem, units.first(shared), threads);
  parallel_for(threads, std::ssize(units) - shared,
               [&](int64_t index) { run_together(problem, units.subspan(shared + index, 1), 1); });
}

void clear(const ScoreGradient& gradient, const Device& device) {
  if (!gradient) return;
  const int threads = threads_for(device, 0.2 * static_cast<double>(gradient.elements()));
  parallel_ranges(threads, gradient.elements() / gradient.keys, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t matrix = row / gradient.queries;
      float* first = gradient.at(static_cast<int>(matrix / gradient.heads),
                                 static_cast<int>(matrix % gradient.heads),
                                 static_cast<int>(row % gradient.queries));
      for (int key = 0; key < gradient.keys; ++key) first[key * gradient.key_stride] = 0;
    }
  });
}

// What one head of one sequence adds to `d_sinks`.
double d_sink_of(const Problem& problem, int index, int head) {
  const Rows queries = problem.forward.sequence(index).queries;
  const float sink = problem.forward.sink(index, head);
  std::array<float, max_head_dim> d_out;
  double sum = 0;
  for (int row = queries.first; row < queries.first + queries.count; ++row) {
    sum += read_terms(problem, index, row, head, d_out.data()).d_sink(sink);
  }
  return sum;
}

void write_d_sinks(const Problem& problem, const Device& device) {
  const attention::Problem& call = problem.forward;
  const ScoreGradient& d_sinks = problem.d_sinks;
  const double rows = static_cast<double>(call.queries.rows) * (call.packed ? 1 : call.batch);
  const int threads = threads_for(device, 0.3 * rows * call.heads * call.value_dim);
  parallel_for(threads, d_sinks.elements(), [&](int64_t element) {
    const auto own_index = static_cast<int>(element / d_sinks.heads);
    const auto own_head = static_cast<int>(element % d_sinks.heads);
    const int index_end = d_sinks.batch == 1 ? call.batch : own_index + 1;
    const int head_end = d_sinks.heads == 1 ? call.heads : own_head + 1;
    double sum = 0;
    for (int index = own_index; index < index_end; ++index) {
      for (int head = own_head; head < head_end; ++head) sum += d_sink_of(problem, index, head);
    }
    *d_sinks.at(own_index, own_head) = static_cast<float>(sum);
  });
}

void run(const Problem& problem, const Launch& launch) {
  const attention::Problem& call = problem.forward;
  clear(problem.d_bias, launch.device());
  const std::vector<Unit> units = units_of(problem);
  for (auto first = units.begin(), end = first; first != units.end(); first = end) {
    end = std::ranges::upper_bound(first, units.end(), first->round, {}, &Unit::round);
    run_round(problem, {first, end}, launch.device());
  }
  if (problem.d_sinks) write_d_sinks(problem, launch.device());

  if (!call.packed) return;
  for (const bool before : {true, false}) {
    Gradient::of_q(problem).clear(0, call.unclaimed_rows(before), 0, call.heads);
    Gradient::of_k(problem).clear(0, problem.unclaimed_keys(before), 0, call.kv_heads);
    Gradient::of_v(problem).clear(0, problem.unclaimed_keys(before), 0, call.kv_heads);
  }
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(tiled, .run = run);

}  // namespace treadle::attention::backward::TREADLE_ISA
