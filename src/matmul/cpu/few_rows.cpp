// The CPU kernel for a few rows of a, where the time goes on reading b. It streams b once, straight
// from where it lies, in whichever direction is dense. A few columns of b are the same, transposed.
#include <algorithm>
#include <array>

#include "cpu/kernel_rows.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"
#include "matmul/cpu/blocks.h"

namespace treadle::matmul::inline TREADLE_ISA {
namespace {

using namespace cpu;

// Beyond this, copying b for the packed kernel costs less than its larger tile saves.
constexpr int64_t max_rows = 16;

// Lines of b that are read side by side, which keeps more of memory's latency in flight.
constexpr int streams = 4;

// Rows of a whose sums with all the streams fit in registers.
constexpr int tile_rows = registers == 32 ? 4 : 2;

// Threads share out the columns in groups, and sum up to `block_sums` of out at a time, in L1.
constexpr int64_t group_columns = 16;
constexpr int64_t block_sums = 4096;

constexpr int prefetch_bytes = 1024;

// The dot products of `rows` rows of a with one dense column of b from each stream.
template <int rows, class Element>
void dot_tile(Floats a, const Element* b, int64_t column_stride,
              const std::array<int64_t, streams>& columns, int64_t depth, Floats sums) {
  Vec tile[rows][streams] = {};
  const auto add = [&](int64_t k, const auto& load_b) TREADLE_INLINE_LAMBDA {
    unroll<streams>([&](auto j) TREADLE_INLINE_LAMBDA {
      const Vec column = load_b(b + columns[j] * column_stride + k);
      unroll<rows>([&](auto i) TREADLE_INLINE_LAMBDA {
        tile[i][j] = fma(load(a.row(i) + k), column, tile[i][j]);
      });
    });
  };
  int64_t k = 0;
  for (; k + lanes <= depth; k += lanes) {
    add(k, [](const Element* at) TREADLE_INLINE_LAMBDA {
      __builtin_prefetch(at + prefetch_bytes / sizeof(Element));
      return load(at);
    });
  }
  if (const auto rest = static_cast<int>(depth - k); rest > 0) {
    add(k, [&](const Element* at) TREADLE_INLINE_LAMBDA { return load_first(at, rest); });
  }
  unroll<rows * streams>([&](auto index) TREADLE_INLINE_LAMBDA {
    sums.row(index / streams)[columns[index % streams]] =
        reduce_add(tile[index / streams][index % streams]);
  });
}

// For dense columns, as a linear layer's weights have. Each stream takes its own run of columns,
// which in memory is one long line. The last run may be short, and repeats its last column.
template <class Element>
void multiply_by_columns(Floats a, const Element* b, int64_t column_stride, const Block& block,
                         int64_t depth, Floats sums) {
  const int64_t run = ceil_div(block.columns, streams);
  for (int64_t step = 0; step < run; ++step) {
    std::array<int64_t, streams> columns{};
    for (int j = 0; j < streams; ++j) columns[j] = std::min(j * run + step, block.columns - 1);
    for (int64_t row = 0; row < block.rows; row += tile_rows) {
      unroll<tile_rows>([&](auto last) TREADLE_INLINE_LAMBDA {
        if (std::min<int64_t>(tile_rows, block.rows - row) != last + 1) return;
        dot_tile<last + 1>({a.row(row), a.pitch}, b, column_stride, columns, depth,
                           {sums.row(row), sums.pitch});
      });
    }
  }
}

// sums += a [rows, count] @ b [count, columns]
template <int count, class Element>
void add_rows(Floats a, const Element* b, int64_t row_stride, const Block& block, Floats sums) {
  const int64_t rows = block.rows;
  const auto add = [&](int64_t column, const auto& load_b) TREADLE_INLINE_LAMBDA {
    Vec lines[count];
    unroll<count>([&](auto k)
                      TREADLE_INLINE_LAMBDA { lines[k] = load_b(b + k * row_stride + column); });
    for (int64_t row = 0; row < rows; ++row) {
      Vec sum = load(sums.row(row) + column);
      unroll<count>([&](auto k)
                        TREADLE_INLINE_LAMBDA { sum = fma(splat(a.row(row)[k]), lines[k], sum); });
      store(sums.row(row) + column, sum);
    }
  };
  const int64_t whole = block.columns / lanes * lanes;
  for (int64_t column = 0; column < whole; column += lanes) {
    add(column, [&](const Element* at) TREADLE_INLINE_LAMBDA {
      __builtin_prefetch(at + count * row_stride, /*write=*/0, /*locality=*/2);
      return load(at);
    });
  }
  if (const auto rest = static_cast<int>(block.columns - whole); rest > 0) {
    add(whole, [&](const Element* at) TREADLE_INLINE_LAMBDA { return load_first(at, rest); });
  }
}

// For dense rows: each is scaled and added to the sums.
template <class Element>
void multiply_by_rows(Floats a, const Element* b, int64_t row_stride, const Block& block,
                      int64_t depth, Floats sums) {
  constexpr int together = 2 * streams;
  int64_t k = 0;
  for (; k + together <= depth; k += together) {
    add_rows<together>({a.data + k, a.pitch}, b + k * row_stride, row_stride, block, sums);
  }
  for (; k < depth; ++k)
    add_rows<1>({a.data + k, a.pitch}, b + k * row_stride, row_stride, block, sums);
}

bool has_dense_rows(const Product& product, const Matrix& b) {
  return b.column_stride == 1 || product.columns == 1 || product.depth == 0;
}

bool has_dense_columns(const Product& product, const Matrix& b) {
  return b.row_stride == 1 || product.depth == 1;
}

// sums = a @ b, where b is the product's `b` or its `up`.
void sum_block(const Product& product, Floats a, const Matrix& b, const Block& block, Floats sums) {
  std::fill(sums.data, sums.row(block.rows), 0.0F);
  with_element(b.dtype, [&]<class Element>(Element) {
    const auto* first = reinterpret_cast<const Element*>(b.data) + b.offset(0, block.first_column);
    if (has_dense_columns(product, b)) {
      multiply_by_columns(a, first, b.column_stride, block, product.depth, sums);
    } else {
      multiply_by_rows(a, first, b.row_stride, block, product.depth, sums);
    }
  });
}

// Columns `begin` up to `end` of one product.
void multiply(const Product& product, int64_t begin, int64_t end) {
  const int64_t width = std::min(block_sums / product.rows / group_columns * group_columns,
                                 round_up(end - begin, lanes));
  const int64_t a_pitch = round_up(product.depth, lanes);
  const Scratch<float> memory(product.rows * (a_pitch + 2 * width));
  const Floats a{memory.data(), a_pitch};
  const Floats sums{a.row(product.rows), width};
  const Floats ups{sums.row(product.rows), width};
  read_block(product, product.a, {0, product.rows, 0, product.depth}, a);

  for (int64_t column = begin; column < end; column += width) {
    const Block block{0, product.rows, column, std::min(width, end - column)};
    sum_block(product, a, product.b, block, sums);
    if (product.is_gated) sum_block(product, a, product.up, block, ups);
    write_block(product, block, sums, ups);
  }
}

bool can_stream(const Product& product) {
  const auto has_dense_axis = [&](const Matrix& b) {
    return has_dense_rows(product, b) || has_dense_columns(product, b);
  };
  return product.rows <= max_rows && has_dense_axis(product.b) && !product.rounds(product.b) &&
         (!product.is_gated || has_dense_axis(product.up));
}

const char* refuse(const Problem& problem, const Device& /*device*/) {
  static_assert(max_rows == 16);
  if (can_stream(problem.first)) return nullptr;
  if (problem.first.is_gated) {
    return "needs at most 16 rows, and weights that have a dense axis and need no rounding";
  }
  if (can_stream(problem.transposed().first)) return nullptr;
  return "needs M at most 16 and a b that has a dense axis and needs no rounding, or N at most 16 "
         "and such an a";
}

void run(const Problem& given, const Launch& launch) {
  const Problem problem = can_stream(given.first) ? given : given.transposed();
  const Product& first = problem.first;
  const int64_t groups = ceil_div(first.columns, group_columns);
  const int64_t all_groups = problem.batch.count() * groups;

  // One thread reads about 10 bytes a nanosecond.
  const double bytes = static_cast<double>(problem.batch.count() * first.columns) *
                       static_cast<double>(first.depth + lanes) * size_of(first.b.dtype) *
                       first.projections();
  parallel_ranges(threads_for(launch.device(), bytes / 10), all_groups,
                  [&](int64_t at, int64_t end) {
                    while (at < end) {
                      const int64_t group = at % groups;
                      const int64_t count = std::min(groups - group, end - at);
                      multiply(problem.product(at / groups), group * group_columns,
                               std::min(first.columns, (group + count) * group_columns));
                      at += count;
                    }
                  });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(few_rows, .refuse = refuse, .run = run);

}  // namespace treadle::matmul::inline TREADLE_ISA
