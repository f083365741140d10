// The host-side plans and the index logic of the GPU's kernels for GGUF weights.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>
#include <span>
#include <vector>

#include "cpu/device.h"
#include "matmul/kernels.h"
#include "quantized/cuda/few_rows/walk.h"
#include "quantized/cuda/pieces.h"

namespace treadle::quantized {
namespace {

using namespace spans;  // NOLINT(google-build-using-namespace)

struct alignas(chunk_bytes) Chunk {
  uint8_t bytes[chunk_bytes];
};

class RandomBytes {
 public:
  RandomBytes(size_t count, std::mt19937& random) : chunks_(ceil_div(count, chunk_bytes)) {
    for (Chunk& chunk : chunks_) {
      for (uint8_t& byte : chunk.bytes) byte = static_cast<uint8_t>(random());
    }
  }
  const uint8_t* data() const { return reinterpret_cast<const uint8_t*>(chunks_.data()); }

 private:
  std::vector<Chunk> chunks_;
};

// Weight e of a span, by the formula of spans.h.
template <class Reader>
double weight_of(const uint8_t* span, int e) {
  const int step = e / step_depth;
  const Reader lane(span, e % step_depth / lane_depth);
  const Codes codes = lane.codes(step);
  const double code = from_float16(e % 2 == 0 ? codes.even : codes.odd, e / 2 % 2) * codes_in_one;
  const double scale = lane.scale(step - step % Reader::scale_steps);
  double weight = lane.factor() * scale * (code / Reader::gain(step) - Reader::zero);
  if constexpr (Reader::has_offsets) {
    const int run = step / run_steps;
    weight -= double{lane.offset_factor()} * from_float16(Reader(span, run / 2).offsets(), run % 2);
  }
  return weight;
}

TEST(GgufSpans, ReadersAgreeWithTheDecoders) {
  std::mt19937 random(1);
  for_each_reader([&]<class Reader>() {
    using Block = typename Reader::Block;
    int compared = 0;
    for (int trial = 0; trial < 50; ++trial) {
      const RandomBytes memory(Reader::alignment + Reader::bytes, random);
      const uint8_t* const span = memory.data() + Reader::alignment;
      for (int e = 0; e < span_depth; ++e) {
        const float expected =
            gguf::decode<Block>(span + e / Block::weights * Block::bytes, e % Block::weights);
        if (!std::isfinite(expected)) continue;
        ASSERT_EQ(static_cast<float>(weight_of<Reader>(span, e)), expected)
            << Block::name << " " << e;
        ++compared;
      }
    }
    EXPECT_GT(compared, 40 * span_depth);
  });
}

Device gpu(int multiprocessors, int shared_kilobytes) {
  Device device;
  device.id.type = TREADLE_CUDA;
  device.code_version = 80;
  device.multiprocessors = multiprocessors;
  device.shared_bytes_per_sm = shared_kilobytes << 10;
  return device;
}

Problem problem_of(gguf::Type type, int64_t rows, int64_t columns, int64_t depth) {
  alignas(256) static uint8_t unread[1 << 20];  // a plan points to rows of its first tile
  Weight weight{.columns = columns, .depth = depth, .data = unread, .type = type};
  gguf::with_block(
      type, [&]<class Block>(Block) { weight.row_bytes = depth / Block::weights * Block::bytes; });
  const Matrix x{.dtype = DType::bfloat16, .row_stride = depth, .column_stride = 1};
  return {.rows = rows, .columns = columns, .depth = depth, .x = x, .weight = weight, .up = weight};
}

TEST(GgufSpans, EveryPlanFitsItsGpu) {
  for_each_reader([&]<class Reader>() {
    for (const Device& device : {gpu(132, 228), gpu(108, 164), gpu(20, 100)}) {
      for (const int rows : {1, 9, 96}) {
        for (const int columns : {1, 4096, 152064}) {
          for (int depth = span_depth; depth <= 70 * span_depth; depth += span_depth) {
            const Problem problem = problem_of(Reader::Block::type, rows, columns, depth);
            ASSERT_EQ(refuse(problem, device), nullptr);
            const Plan plan(problem, device);
            ASSERT_GE(plan.stages, 2);
            ASSERT_LE(plan.warps, most_warps);
            ASSERT_LE(plan.shared_bytes() + cuda::reserved_shared_bytes,
                      device.shared_bytes_per_sm);
            ASSERT_GE(plan.passes * plan.warps * span_depth, depth);
            ASSERT_LT((plan.passes - 1) * plan.warps * span_depth, depth);
            ASSERT_EQ(plan.pitch % (2 * chunk_bytes), chunk_bytes);
          }
        }
      }
    }
  });
}

// What a ring leaves in a stage, with -1 where nothing is written.
std::vector<int> copy_tile(const Plan& plan, const Walk& walk, const uint8_t* end) {
  std::vector<int> stage(plan.stage_bytes - chunk_bytes, -1);
  for (int line = 0; line < tile_lines; ++line) {
    if (!walk.has(line)) continue;
    const int lead = lead_of(walk.start_of(line));
    const uint8_t* const source = walk.start_of(line) - lead;
    const int read = lead + walk.bytes();
    const int written = round_up(read + walk.padding(), chunk_bytes);
    EXPECT_TRUE(plan.is_ragged || (lead == 0 && written == read));
    EXPECT_LE(source + read, end);
    EXPECT_LE(written, plan.pitch);
    for (int i = 0; i < written; ++i) stage.at(line * plan.pitch + i) = i < read ? source[i] : 0;
  }
  return stage;
}

TEST(GgufSpans, EveryWarpFindsItsSpans) {
  std::mt19937 random(2);
  const auto pick = [&](int count) { return static_cast<int>(random() % count); };
  for_each_reader([&]<class Reader>() {
    for (int trial = 0; trial < 40 && !HasFailure(); ++trial) {
      const bool is_even = trial % 4 == 0;
      const int depth_step = is_even ? 8 * span_depth : Reader::Block::weights;
      const int depth = depth_step * (1 + pick(36 * span_depth / depth_step));
      Problem problem = problem_of(Reader::Block::type, 1, 1 + pick(24), depth);
      const int64_t used = problem.weight.row_bytes;
      const int lead = is_even ? 0 : pick(8) * Reader::alignment;
      const int64_t stride =
          round_up(used, Reader::alignment) + (is_even ? 0 : pick(3) * Reader::alignment);
      const int64_t apart = round_up(problem.columns * stride, chunk_bytes);
      const RandomBytes memory(lead + 2 * apart, random);
      problem.is_gated = pick(2) == 0;
      problem.weight.row_bytes = problem.up.row_bytes = stride;
      problem.weight.data = memory.data() + lead;
      problem.up.data = problem.weight.data + apart;
      const uint8_t* const end =
          problem.projection(problem.projections() - 1).row(problem.columns - 1) + used;
      const Device device = gpu(4, pick(2) == 0 ? 228 : 100);
      ASSERT_EQ(refuse(problem, device), nullptr);

      const Plan plan(problem, device);
      const int first_tile = pick(plan.tiles);
      const int tiles = 1 + pick(plan.tiles - first_tile);
      Walk walk(plan, first_tile, tiles, 0);
      for (int step = 0; step < plan.passes * tiles; ++step, walk.advance()) {
        const int pass = step / tiles;
        const int tile = first_tile + step % tiles;
        ASSERT_EQ(walk.stage(), step % plan.stages * plan.stage_bytes);
        ASSERT_EQ(walk.lap_parity(), step / plan.stages % 2);
        const std::vector<int> stage = copy_tile(plan, walk, end);
        for (int line = 0; line < tile_lines; ++line) {
          const int column = tile * plan.tile_columns + line % plan.tile_columns;
          if (column >= problem.columns) continue;
          const uint8_t* const row = problem.projection(line / plan.tile_columns).row(column);
          for (int warp = 0; warp < plan.warps; ++warp) {
            const int offset = plan.span_offset(warp, line % half_lines, pass) +
                               line / half_lines * half_lines * plan.pitch;
            const int own = (pass * plan.warps + warp) * Reader::bytes;
            const int first = own < used ? own : pass * plan.pass_bytes;
            ASSERT_EQ(offset % Reader::alignment, 0);
            for (int i = 0; i < Reader::bytes; ++i) {
              ASSERT_EQ(stage.at(offset + i), first + i < used ? row[first + i] : 0);
            }
          }
        }
      }
      for (int step = 0; step < plan.stages; ++step, walk.advance()) {
        for (const int byte : copy_tile(plan, walk, end)) ASSERT_EQ(byte, -1);
      }
    }
  });
}

TEST(GgufSpans, SumsLieAsTheTensorCoresDealThem) {
  for (int place = 0; place < 2 * group_sums; ++place) {
    const int lane = place % group_sums / 4;
    const int line = lane / 4 + place % 4 / 2 * 8;
    const int row = place / group_sums * 8 + lane % 4 * 2 + place % 2;
    EXPECT_EQ(place_of_sum(line, row), place);
  }
}

// Each piece's kernel is chosen by device, so here the CPU multiplies. Small integers sum exactly.
TEST(Pieces, GiveTheWholeProduct) {
  std::mt19937 random(3);
  const auto pick = [&](int count) { return static_cast<int>(random() % count); };
  treadle_context context{cpu::describe_device(1)};
  const Device& device = Launch{context, nullptr, nullptr, 0}.device();
  const auto floats = [&](int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(pick(5) - 2);
    return values;
  };
  const auto matrix = [](std::vector<float>& values, int64_t row_stride) {
    return Matrix{reinterpret_cast<std::byte*>(values.data()), DType::float32, row_stride, 1};
  };

  std::set<int> piece_counts;
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t rows = 1 + pick(3), columns = 1 + pick(1100), depth = 1 + pick(9);
    std::vector<float> x = floats(rows * depth), bias = floats(columns);
    std::vector<float> weights[] = {floats(depth * columns), floats(depth * columns)};
    std::vector<float> out = floats(rows * columns), expected = out;
    matmul::Problem dense{{.rows = rows,
                           .columns = columns,
                           .depth = depth,
                           .a = matrix(x, depth),
                           .b = matrix(weights[0], columns),
                           .up = matrix(weights[1], columns),
                           .out = matrix(expected, columns),
                           .is_gated = pick(2) == 0}};
    Epilogue& epilogue = dense.first.epilogue;
    epilogue.has_activation = dense.first.is_gated;
    epilogue.gating.activation = Activation::relu;
    epilogue.has_bias = !dense.first.is_gated;
    if (epilogue.has_bias) epilogue.bias = matrix(bias, 0);
    const auto table = dense.first.is_gated ? matmul::gated_kernels() : matmul::kernels();
    std::vector<float> scratch(table.back()->workspace_bytes(dense, device));
    table.back()->run(dense, {context, nullptr, scratch.data(), scratch.size()});

    dense.first.out = matrix(out, columns);
    dense.first.b = {.column_stride = pick(2)};
    const int64_t piece_bytes = pick(40000);
    const size_t bytes = workspace_in_pieces(dense, device, piece_bytes);
    std::vector<uint8_t> workspace(2 * bytes, 0xff);
    int pieces = 0;
    const auto expand = [&](int projection, int64_t first, int64_t count, const Matrix& target) {
      EXPECT_EQ(first % piece_step, 0);
      pieces += projection == 0 ? 1 : 0;
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t n = 0; n < count; ++n) {
          reinterpret_cast<float*>(target.data)[target.offset(k, n)] =
              weights[projection].at(k * columns + first + n);
        }
      }
    };
    multiply_in_pieces(dense, expand, {context, nullptr, workspace.data(), bytes}, piece_bytes);
    ASSERT_EQ(out, expected);
    EXPECT_EQ(std::ranges::count(std::span(workspace).last(bytes), 0xff), bytes);
    piece_counts.insert(pieces);
  }
  EXPECT_GE(piece_counts.size(), 3);
}

}  // namespace
}  // namespace treadle::quantized
