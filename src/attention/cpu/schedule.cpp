#include "attention/cpu/schedule.h"

#include <algorithm>
#include <functional>

namespace treadle::attention {
namespace {

// A tile's queries and sums are visited once for every key tile, so they should stay in L2.
constexpr int tile_bytes = 512 << 10;

// A sequence with no more rows than this cannot keep many threads busy, so its keys are split.
// Parts are long enough that their partial results are small beside their keys.
constexpr int most_rows_to_split = 64;
constexpr int least_part_keys = 512;
constexpr int least_part_keys_per_row = 32;
constexpr int most_parts = 64;

// A sequence whose heads are folded into rows.
struct Folded {
  int index;
  int group_size;
  int64_t rows;
  Band band;

  Folded(const Problem& problem, int index) : Folded(problem, index, problem.sequence(index)) {}

  Folded(const Problem& problem, int index, const Sequence& sequence)
      : index(index),
        group_size(problem.group_size()),
        rows(int64_t{sequence.queries.count} * group_size),
        band(sequence.band) {}

  int key_begin(int64_t row) const { return band.key_begin(static_cast<int>(row / group_size)); }
  int key_end(int64_t row) const { return band.key_end(static_cast<int>(row / group_size)); }
  int keys(int64_t row) const { return key_end(row) - key_begin(row); }

  // Of the rows before this one.
  double cost(int64_t row) const { return row > 0 ? cost_of(row, keys(row / 2)) : 0; }
};

// Of one KV head.
double total_cost(const Problem& problem) {
  double cost = 0;
  for (int index = 0; index < problem.batch; ++index) {
    const Folded sequence(problem, index);
    cost += sequence.cost(sequence.rows);
  }
  return cost;
}

// `splits` is the number of parts that the caller wants, or 0.
void divide_keys(const Folded& sequence, int splits, CpuSchedule& schedule) {
  const auto rows = static_cast<int>(sequence.rows);
  const int begin = sequence.key_begin(0);
  const int keys = sequence.key_end(rows - 1) - begin;
  const int least_keys = std::max(least_part_keys, least_part_keys_per_row * rows);
  const int parts = splits > 0 ? std::min(splits, keys) : std::min(keys / least_keys, most_parts);
  if (parts <= 1) {
    schedule.tiles.push_back(
        {.sequence = sequence.index, .rows = rows, .key_begin = begin, .key_end = begin + keys});
    return;
  }
  schedule.splits.push_back({sequence.index, rows, parts, schedule.partials});
  for (int64_t part = 0; part < parts; ++part) {
    schedule.tiles.push_back({.sequence = sequence.index,
                              .rows = rows,
                              .key_begin = begin + static_cast<int>(keys * part / parts),
                              .key_end = begin + static_cast<int>(keys * (part + 1) / parts),
                              .first_partial = schedule.partials});
    schedule.partials += rows;
  }
}

}  // namespace

double estimate_nanoseconds(const Problem& problem) {
  constexpr double multiply_adds_per_nanosecond = 40;
  constexpr int softmax_cost = 16;  // in multiply-adds
  return total_cost(problem) * problem.kv_heads *
         (problem.head_dim + problem.value_dim + softmax_cost) / multiply_adds_per_nanosecond;
}

CpuSchedule schedule_for_cpu(const Problem& problem, int panel_rows, int threads) {
  const int panel_bytes = panel_rows * (problem.head_dim + problem.value_dim) * int{sizeof(float)};
  const double most_panels = std::max(1, tile_bytes / panel_bytes);

  // Large tiles read the keys least often, and small ones let the threads finish together. So a
  // task takes at most half of a thread's share of the work that is left.
  double cost_left = total_cost(problem);
  const double share = threads > 1 ? 0.5 * problem.kv_heads / threads : most_panels;

  CpuSchedule schedule;
  for (int index = 0; index < problem.batch; ++index) {
    const Folded sequence(problem, index);
    if (sequence.rows > 0 && sequence.rows <= most_rows_to_split) {
      divide_keys(sequence, problem.splits, schedule);
      cost_left -= sequence.cost(sequence.rows);
      continue;
    }
    for (int64_t end = sequence.rows; end > 0;) {
      const double wanted = share * cost_left / cost_of(panel_rows, sequence.keys(end - 1));
      const auto panels = static_cast<int64_t>(std::clamp(wanted, 1.0, most_panels));
      const int64_t first = std::max<int64_t>(0, ceil_div(end, panel_rows) - panels) * panel_rows;
      schedule.tiles.push_back({index, first, static_cast<int>(end - first),
                                sequence.key_begin(first), sequence.key_end(end - 1)});
      cost_left -= sequence.cost(end) - sequence.cost(first);
      end = first;
    }
  }
  if (threads > 1) {
    std::ranges::stable_sort(schedule.tiles, std::greater{}, [](const CpuTile& tile) {
      return cost_of(tile.rows, tile.key_end - tile.key_begin);
    });
  }
  return schedule;
}

}  // namespace treadle::attention
