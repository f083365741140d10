#include "quantized/trellis/plan.h"

#include <algorithm>
#include <limits>

namespace treadle::quantized::trellis {
namespace {

constexpr int64_t size_limit = int64_t{1} << 22;
constexpr int schedulers = 4;  // of a multiprocessor

// Rotated inputs get up to 3/8 of the shared memory, and the warps' rings the rest.
int64_t fewest_slices(const Weight& weight, const Device& device) {
  const int most_runs = device.shared_bytes_per_sm * 3 / 8 / (band_rows * int{sizeof(RotatedRun)});
  return ceil_div(weight.padded_depth() / exl3::rotation, std::max(most_runs, 1));
}

// The time of a plan, in a multiprocessor's issue slots.
int64_t cost_of(const Plan& plan, int multiprocessors) {
  constexpr int decoding = 600;   // of a warp's run
  constexpr int stalls = 3000;    // in a block's run
  constexpr int rotating = 130;   // of a row's run
  constexpr int storing = 50;     // of a warp's row of sums, and reading it back
  constexpr int starting = 8000;  // of a block
  constexpr int adding = 250;     // the latency of one more slice
  const int rows = std::min(plan.rows, band_rows);
  const int64_t run = plan.warps * decoding + stalls + rows * rotating;
  const int64_t block = starting + plan.slice_runs * run + int64_t{plan.warps} * rows * storing;
  return ceil_div(plan.blocks(), multiprocessors) * block + int64_t{plan.slices} * adding;
}

bool is_in_chunks(const Weight& weight) {
  return reinterpret_cast<uintptr_t>(weight.data) % chunk_bytes == 0 &&
         weight.row_bytes % chunk_bytes == 0;
}

}  // namespace

// A multiprocessor holds one block. For each size of block, the slices fill the fewest waves.
Plan::Plan(const Problem& problem, const Device& device)
    : rows(static_cast<int>(problem.rows)),
      projections(problem.projections()),
      padded_columns(static_cast<int>(problem.weight.padded_columns())),
      runs(static_cast<int>(problem.weight.padded_depth() / exl3::rotation)),
      has_four_bits(problem.weight.half_bits == four_bits &&
                    problem.projection(projections - 1).half_bits == four_bits) {
  const int multiprocessors = device.multiprocessors;
  const auto fewest = static_cast<int>(fewest_slices(problem.weight, device));
  int64_t least_cost = std::numeric_limits<int64_t>::max();
  Plan plan = *this;
  for (plan.warps = schedulers; plan.warps <= most_warps(groups()); plan.warps += schedulers) {
    plan.column_blocks = ceil_div(padded_columns, plan.warps * warp_columns);
    const int slice_blocks = ceil_div(rows, band_rows) * projections * plan.column_blocks;
    const int room = round_up(slice_blocks * fewest, multiprocessors);
    plan.slice_runs = ceil_div(runs, room / slice_blocks);
    plan.slices = ceil_div(runs, plan.slice_runs);
    const int64_t cost = cost_of(plan, multiprocessors);
    if (cost < least_cost &&
        plan.shared_bytes() <= shared_bytes_limit(device.shared_bytes_per_sm)) {
      least_cost = cost;
      *this = plan;
    }
  }
}

const char* refuse_few_rows(const Problem& problem, const Device& device) {
  if (problem.format() != Format::exl3) return "needs EXL3 weights";
  if (device.code_version < 80) return "needs code for sm_80 or later";
  if (problem.rows > most_rows || problem.x.dtype == DType::float32) {
    return "needs up to 64 rows of float16 or bfloat16";
  }
  if (problem.x.column_stride != 1 && problem.depth > 1) return "needs an x with dense rows";
  const Weight& last = problem.projection(problem.projections() - 1);
  if (!is_in_chunks(problem.weight) || !is_in_chunks(last)) {
    return "needs a trellis whose start and rows are aligned to 16 bytes";
  }
  if (last.codebook.sums_bytes() != problem.weight.codebook.sums_bytes()) {
    return "needs the mul1 codebook in both weights or in neither";
  }
  if (std::max(problem.columns, problem.depth) > size_limit) return "needs sizes of up to 2^22";
  return nullptr;
}

// Slices beyond the fewest only fill up a wave.
size_t few_rows_workspace(const Problem& problem, const Device& device) {
  const int64_t columns = problem.projections() * problem.weight.padded_columns();
  const int64_t wave_columns = int64_t{device.multiprocessors} * most_warps(1) * warp_columns;
  const int64_t runs = problem.weight.padded_depth() / exl3::rotation;
  const int64_t row_sums =
      std::min(fewest_slices(problem.weight, device) * columns + wave_columns, runs * columns);
  return std::min<int64_t>(problem.rows, most_rows) * row_sums * sizeof(float);
}

}  // namespace treadle::quantized::trellis
