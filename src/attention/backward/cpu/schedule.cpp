#include "attention/backward/cpu/schedule.h"

#include <algorithm>
#include <utility>

namespace treadle::attention::backward {
namespace {

// A tile's rows are visited once for every key tile, so they should stay in L2.
constexpr int tile_bytes = 512 << 10;

// Enough for threads that share units to finish together.
constexpr int tiles_per_thread = 4;

// q and dq are held transposed, q also as it is, and d_out both ways. The five products have the
// same sizes.
int channels_of_products(const attention::Problem& call) {
  return 3 * call.head_dim + 2 * call.value_dim;
}

Unit unit_of(const attention::Problem& call, int index) {
  constexpr double multiply_adds_per_nanosecond = 40;
  const Sequence sequence = call.sequence(index);
  const int queries = sequence.queries.count;
  Unit unit{.sequence = index, .rows = int64_t{queries} * call.group_size()};
  if (unit.rows == 0) return unit;
  const Band& band = sequence.band;
  unit.key_begin = band.key_begin(0);
  unit.key_end = band.key_end(queries - 1);
  const int keys = band.key_end(queries / 2) - band.key_begin(queries / 2);
  unit.nanoseconds =
      cost_of(unit.rows, keys) * channels_of_products(call) / multiply_adds_per_nanosecond;
  return unit;
}

}  // namespace

std::vector<Unit> units_of(const Problem& problem) {
  const attention::Problem& call = problem.forward;
  const bool sums_sequences = problem.d_bias && problem.d_bias.batch == 1;
  const bool sums_heads = problem.d_bias && problem.d_bias.heads == 1;
  std::vector<Unit> units;
  for (int index = 0; index < call.batch && call.kv_heads > 0; ++index) {
    for (Unit unit = unit_of(call, index); unit.kv_head < call.kv_heads; ++unit.kv_head) {
      unit.round =
          (sums_sequences ? int64_t{index} * call.kv_heads : 0) + (sums_heads ? unit.kv_head : 0);
      units.push_back(unit);
    }
  }
  std::ranges::stable_sort(
      units, {}, [](const Unit& unit) { return std::pair(unit.round, -unit.nanoseconds); });
  return units;
}

int64_t count_shared(const Problem& problem, std::span<const Unit> units, int threads) {
  // Tiles take turns key by key, which does not protect an element that all keys add to.
  if (threads == 1 || (problem.d_bias && problem.d_bias.keys == 1)) return 0;
  double total = 0;
  for (const Unit& unit : units) total += unit.nanoseconds;
  const int64_t too_long = std::ranges::count_if(
      units, [&](const Unit& unit) { return unit.nanoseconds * threads > 1.01 * total; });
  return too_long + (std::ssize(units) - too_long) % threads;
}

std::vector<UnitTile> tiles_of(const Problem& problem, std::span<const Unit> units, int panel_rows,
                               int threads) {
  const attention::Problem& call = problem.forward;
  const int panel_bytes = panel_rows * channels_of_products(call) * int{sizeof(float)};
  int64_t panels = std::max(1, tile_bytes / panel_bytes);
  if (threads > 1) {
    int64_t all_panels = 0;
    for (const Unit& unit : units) all_panels += ceil_div(unit.rows, panel_rows);
    panels = std::clamp<int64_t>(all_panels / threads / tiles_per_thread, 1, panels);
  }

  std::vector<UnitTile> tiles;
  const auto add_tile = [&](int64_t unit, int64_t end, int64_t leader) {
    if (end == 0) return;
    const int sequence = units[unit].sequence;
    const Band band = call.sequence(sequence).band;
    const int64_t first = std::max<int64_t>(0, ceil_div(end, panel_rows) - panels) * panel_rows;
    tiles.push_back({{sequence, first, static_cast<int>(end - first),
                      band.key_begin(static_cast<int>(first / call.group_size())),
                      band.key_end(static_cast<int>((end - 1) / call.group_size()))},
                     unit,
                     leader});
  };
  // Breadth first, so that a tile starts as long after its leader as can be.
  for (int64_t unit = 0; unit < std::ssize(units); ++unit) {
    add_tile(unit, units[unit].rows, UnitTile::none);
  }
  for (int64_t leader = 0; leader < std::ssize(tiles); ++leader) {
    add_tile(tiles[leader].unit, tiles[leader].tile.first_row, leader);
  }
  return tiles;
}

}  // namespace treadle::attention::backward
