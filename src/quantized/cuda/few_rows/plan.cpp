#include "quantized/cuda/few_rows/plan.h"

#include <algorithm>

#include "quantized/cuda/operands.h"

namespace treadle::quantized::spans {
namespace {

// Every block of rows decodes the weights again. With more, expanding them once is sooner done.
constexpr int most_row_blocks = 6;

constexpr int warp_threads = 32;
constexpr int most_total_bytes = 32 << 10;
constexpr int64_t most_columns = int64_t{1} << 30;

// All 0 for a type that has no reader.
struct Shape {
  int span_bytes = 0;
  int alignment = 0;
};

Shape shape_of(gguf::Type type) {
  Shape shape;
  for_each_reader([&]<class Reader>() {
    if (Reader::Block::type == type) shape = {Reader::bytes, Reader::alignment};
  });
  return shape;
}

bool is_aligned(const Weight& weight, int alignment) {
  return lead_of(weight.data) % alignment == 0 && weight.row_bytes % alignment == 0;
}

bool are_alike(const Weight& gate, const Weight& up) {
  return gate.type == up.type && gate.row_bytes == up.row_bytes &&
         lead_of(gate.data) == lead_of(up.data);
}

int block_rows_of(const Problem& problem) {
  const bool is_split = problem.x.dtype == DType::float32;
  return is_split || problem.rows <= group_rows ? group_rows : 2 * group_rows;
}

}  // namespace

Plan::Plan(const Problem& problem, const Device& device)
    : product(dense_of(problem).first),
      tile_columns(tile_lines / problem.projections()),
      tiles(static_cast<int>(ceil_div(problem.columns, tile_columns))),
      groups(problem.x.dtype == DType::float32 || problem.rows > group_rows ? 2 : 1),
      block_rows(block_rows_of(problem)),
      row_blocks(static_cast<int>(ceil_div(problem.rows, block_rows))),
      by_row_blocks(row_blocks) {
  const Weight& weight = problem.weight;
  upper = weight.data;
  lower = problem.is_gated ? problem.up.data : weight.row(half_lines);
  line_stride = weight.row_bytes;
  tile_stride = tile_columns * line_stride;
  span_bytes = shape_of(weight.type).span_bytes;
  used_bytes = static_cast<int>(problem.depth * span_bytes / span_depth);
  last_padding = static_cast<int>(ceil_div(problem.depth, span_depth)) * span_bytes - used_bytes;

  // The fewest passes, and then the most blocks on a multiprocessor, that leave room for a ring.
  // A lone block needs three stages to keep memory busy; several cover each other's gaps.
  for (int warp_limit = most_warps; warp_limit >= 1; --warp_limit) {
    passes = static_cast<int>(ceil_div(problem.depth, warp_limit * span_depth));
    warps = static_cast<int>(ceil_div(problem.depth, int64_t{passes} * span_depth));
    pass_bytes = warps * span_bytes;
    last_pass_bytes = used_bytes - (passes - 1) * pass_bytes;
    is_ragged = !is_aligned(problem.weight, chunk_bytes) || problem.depth % span_depth != 0 ||
                pass_bytes % chunk_bytes != 0 || used_bytes % chunk_bytes != 0;
    has_bulk_copies = device.code_version >= 90 && !is_ragged;
    for (int resident = most_warps / warps; resident >= 1; --resident) {
      share_out(resident, device);
      if (stages >= (resident == 1 ? 3 : 2)) return;
    }
  }
}

void Plan::share_out(int resident, const Device& device) {
  const int tile_bytes = groups * group_sums * static_cast<int>(sizeof(float));
  const int wave = std::max(1, device.multiprocessors * resident / row_blocks);
  const int waves = ceil_div(tiles, wave * (most_total_bytes / tile_bytes));
  block_tiles = ceil_div(tiles, wave * waves);
  by_block_columns = cuda::Divisor(block_tiles * tile_columns);
  column_writers = std::max(1, warps * warp_threads / (block_tiles * tile_columns));

  set_bytes = round_up(warps, gathered_warps) * tile_bytes;
  totals_offset = 2 * set_bytes;
  ring_offset = totals_offset + block_tiles * tile_bytes;
  pitch = (ceil_div(pass_bytes + (is_ragged ? chunk_bytes : 0), chunk_bytes) | 1) * chunk_bytes;
  stage_bytes = tile_lines * pitch + chunk_bytes;
  const int room = device.shared_bytes_per_sm / resident - cuda::reserved_shared_bytes;
  stages = std::min(most_stages, (room - ring_offset) / stage_bytes);
  last_stage_offset = (stages - 1) * stage_bytes;
}

const char* refuse(const Problem& problem, const Device& device) {
  if (const char* reason = refuse_gguf(problem.weight)) return reason;
  if (device.code_version < 80) return "needs code for sm_80 or later";
  const Shape shape = shape_of(problem.weight.type);
  if (shape.span_bytes == 0) return "has no reader for this block type";
  if (problem.is_gated && !are_alike(problem.weight, problem.up)) {
    return "needs gate and up of one block type, row stride and alignment";
  }
  static_assert(most_row_blocks == 6);
  if (problem.rows > int64_t{most_row_blocks} * block_rows_of(problem)) {
    return "needs up to 96 rows, or 48 in float32";
  }
  if (problem.columns > most_columns) return "needs an N of up to 2^30";
  if (!has_aligned_rows(problem.x, problem.rows)) {
    return "needs rows of x that are dense and 16-byte aligned";
  }
  if (!is_aligned(problem.weight, shape.alignment)) {
    return "needs rows of blocks aligned to 4 bytes (2 for Q6_K)";
  }
  return nullptr;
}

}  // namespace treadle::quantized::spans
