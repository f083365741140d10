// The CPU kernel for a few rows of x. It streams the weights once, and no more of them are ever
// floats than fit the registers (GGUF) or a corner of L1 (EXL3).
#include <algorithm>
#include <array>
#include <optional>

#include "cpu/kernel_rows.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"
#include "quantized/cpu/blocks.h"
#include "quantized/cpu/ends.h"

namespace treadle::quantized::inline TREADLE_ISA {
namespace {

using namespace cpu;

// Beyond this, the packed kernel's larger tile saves more than its panels cost.
constexpr int64_t max_rows = 8;

// Outputs whose sums a thread finishes together.
constexpr int64_t strip_columns = 256;

template <int locality>
TREADLE_INLINE void prefetch(const uint8_t* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += cache_line_bytes) {
    __builtin_prefetch(start + at, /*write=*/0, locality);
  }
}

// ---- GGUF --------------------------------------------------------------------------------------

// Runs of outputs that are read side by side. They share each load of x, and keep more of memory's
// latency in flight.
constexpr int streams = 2;
constexpr int prefetch_bytes = 4096;  // a page, at whose end the hardware stops

// The dot products of `rows` rows of x with one output's weights from each stream.
template <class Block, int rows>
void dot_tile(Floats x, std::array<const uint8_t*, streams> blocks, int64_t depth,
              const std::array<int64_t, streams>& columns, Floats sums) {
  // One row takes two chains of sums, so as not to wait for its own additions.
  constexpr int chains = rows == 1 ? 2 : 1;
  Vec tile[rows][streams][chains] = {};
  const auto add = [&](int64_t k, const Weights<Block>& first, const Weights<Block>& second)
                       TREADLE_INLINE_LAMBDA {
                         for (const uint8_t* block : blocks)
                           prefetch<3>(block + prefetch_bytes, Block::bytes);
                         for_each_vector<Block>([&](int e) TREADLE_INLINE_LAMBDA {
                           unroll<streams>([&](auto j) TREADLE_INLINE_LAMBDA {
                             const Vec values = (j == 0 ? first : second)[e];
                             unroll<rows>([&](auto i) TREADLE_INLINE_LAMBDA {
                               Vec& sum = tile[i][j][e / 16 % chains];
                               sum = fma(load(x.row(i) + k + e), values, sum);
                             });
                           });
                         });
                         for (const uint8_t*& block : blocks) block += Block::bytes;
                       };

  if constexpr (Block::weights == Block::group) {
    for (int64_t k = 0; k < depth; k += Block::weights) {
      add(k, Weights<Block>(blocks[0]), Weights<Block>(blocks[1]));
    }
  } else {
    // Unpacking a large block is a long chain, so it is done a step ahead of its use.
    std::optional<Weights<Block>> ring[2][streams];
    for (int j = 0; j < streams; ++j) ring[0][j].emplace(blocks[j]);
    for (int64_t k = 0, now = 0; k < depth; k += Block::weights, now ^= 1) {
      const int step = k + Block::weights < depth ? Block::bytes : 0;
      for (int j = 0; j < streams; ++j) ring[now ^ 1][j].emplace(blocks[j] + step);
      add(k, *ring[now][0], *ring[now][1]);
    }
  }
  unroll<rows * streams>([&](auto index) TREADLE_INLINE_LAMBDA {
    const auto& chain = tile[index / streams][index % streams];
    sums.row(index / streams)[columns[index % streams]] =
        reduce_add(chains == 1 ? chain[0] : chain[0] + chain[chains - 1]);
  });
}

// The last stream's run may be short, and then repeats its last output.
void sum_blocks(const Weight& weight, Floats x, const matmul::Block& strip, Floats sums) {
  const int64_t count = std::min(strip.columns, weight.columns - strip.first_column);
  const int64_t run = ceil_div(count, streams);
  gguf::with_block(weight.type, [&]<class Block>(Block) {
    for (int64_t step = 0; step < run; ++step) {
      std::array<int64_t, streams> columns{};
      std::array<const uint8_t*, streams> blocks{};
      for (int j = 0; j < streams; ++j) {
        columns[j] = std::min(j * run + step, count - 1);
        blocks[j] = weight.row(strip.first_column + columns[j]);
      }
      for (int64_t row = 0; row < strip.rows;) {
        const auto take = [&]<int rows>() {
          dot_tile<Block, rows>({x.row(row), x.pitch}, blocks, weight.depth, columns,
                                {sums.row(row), sums.pitch});
          row += rows;
        };
        if (strip.rows - row >= 4) {
          take.template operator()<4>();
        } else if (strip.rows - row >= 2) {
          take.template operator()<2>();
        } else {
          take.template operator()<1>();
        }
      }
    }
  });
}

// ---- EXL3 --------------------------------------------------------------------------------------

// Rows of tiles lie far apart, so the hardware does not fetch ahead.
constexpr int64_t prefetch_tile_rows = 2;

// sums += x [16] @ values [16, columns]
TREADLE_INLINE void add_tile_row(const float* x, Floats values, int64_t columns, float* sums) {
  constexpr int width = 4;
  for (int64_t column = 0; column < columns; column += int64_t{width} * lanes) {
    Vec parts[width] = {};
    unroll<exl3::tile_side * width>([&](auto index) TREADLE_INLINE_LAMBDA {
      constexpr int64_t k = index / width;
      constexpr int64_t j = index % width;
      parts[j] = fma(splat(x[k]), load(values.row(k) + column + j * lanes), parts[j]);
    });
    unroll<width>([&](auto j) TREADLE_INLINE_LAMBDA {
      float* sum = sums + column + int64_t{j} * lanes;
      store(sum, load(sum) + parts[j]);
    });
  }
}

void sum_tiles(const Weight& weight, Floats x, const matmul::Block& strip, Floats sums) {
  constexpr int side = exl3::tile_side;
  constexpr int64_t piece = 64;
  const Trellis trellis(weight);
  const int64_t depth = weight.padded_depth();
  const int64_t piece_bytes = piece / side * exl3::tile_bytes(weight.half_bits);
  alignas(Vec) float values[side * piece];
  for (int64_t k = 0; k < depth; k += side) {
    const int64_t ahead = std::min(k / side + prefetch_tile_rows, depth / side - 1);
    for (int64_t at = 0; at < strip.columns; at += piece) {
      const int64_t column = strip.first_column + at;
      prefetch<2>(reinterpret_cast<const uint8_t*>(weight.tile(ahead, column / side)), piece_bytes);
      trellis.expand({k, side, column, piece}, {values, piece});
      for (int64_t row = 0; row < strip.rows; ++row) {
        add_tile_row(x.row(row) + k, {values, piece}, piece, sums.row(row) + at);
      }
    }
  }
}

// ---- Both --------------------------------------------------------------------------------------

// Outputs `begin` up to `end`, which are whole steps.
void multiply_columns(const Problem& problem, int64_t begin, int64_t end) {
  const int64_t rows = problem.rows;
  const int64_t depth = summed_depth(problem.weight);
  const bool is_exl3 = problem.format() == Format::exl3;
  const int projections = problem.is_gated ? 2 : 1;
  const int inputs = is_exl3 ? projections : 1;  // each EXL3 weight has its own suh
  const int64_t pitch = depth + cache_line_bytes / sizeof(float);  // off a power of two
  const Scratch<float> memory(rows * (inputs * pitch + 2 * strip_columns));
  const Floats x[] = {{memory.data(), pitch}, {&memory[(inputs - 1) * rows * pitch], pitch}};
  const Floats sums[] = {{x[1].row(rows), strip_columns},
                         {x[1].row(rows) + rows * strip_columns, strip_columns}};
  for (int index = 0; index < inputs; ++index) {
    read_inputs(problem, problem.projection(index), {0, rows, 0, depth}, x[index]);
  }

  for (int64_t column = begin; column < end; column += strip_columns) {
    const matmul::Block strip{0, rows, column, std::min(strip_columns, end - column)};
    for (int index = 0; index < projections; ++index) {
      std::fill(sums[index].data, sums[index].row(rows), 0.0F);
      (is_exl3 ? sum_tiles : sum_blocks)(problem.projection(index), x[index], strip, sums[index]);
    }
    write_outputs(problem, strip, sums[0], sums[1]);
  }
}

const char* refuse(const Problem& problem, const Device& /*device*/) {
  static_assert(max_rows == 8);
  return problem.rows <= max_rows ? nullptr : "needs at most 8 rows";
}

void run(const Problem& problem, const Launch& launch) {
  // One thread decodes about 10 weights a nanosecond.
  const double weights = static_cast<double>(problem.columns) * static_cast<double>(problem.depth) *
                         problem.projections();
  const int64_t step = column_step(problem.weight);
  parallel_ranges(
      threads_for(launch.device(), weights / 10), ceil_div(problem.columns, step),
      [&](int64_t begin, int64_t end) { multiply_columns(problem, begin * step, end * step); });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(few_rows, .refuse = refuse, .run = run);

}  // namespace treadle::quantized::inline TREADLE_ISA
