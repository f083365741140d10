// Matmul's index logic: repeats, folding, the calls given to cuBLASLt, and the GPU kernel's tile.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "matmul/cpu/division.h"
#include "matmul/cuda/gemm_plan.h"
#include "matmul/cuda/tile.h"
#include "matmul/cuda/tile_grid.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

using testing::HasSubstr;
using Sizes = std::vector<int64_t>;

// Only its addresses are used.
alignas(256) std::array<std::byte, 1 << 20> memory;
std::byte* const origin = &memory[memory.size() / 2];

int64_t place(const void* data) { return (static_cast<const std::byte*>(data) - origin) / 2; }

// One multiply-add, as the places of its out, a, b and bias.
using Term = std::array<int64_t, 4>;
using Terms = std::multiset<Term>;

struct View {
  Sizes shape;
  Sizes stride;
};

View dense(const Sizes& shape) {
  View view{shape, shape};
  std::exclusive_scan(shape.rbegin(), shape.rend(), view.stride.rbegin(), int64_t{1},
                      std::multiplies());
  return view;
}

View swapped(View view, int first, int second) {
  std::swap(view.shape[first], view.shape[second]);
  std::swap(view.stride[first], view.stride[second]);
  return view;
}

// Tensors of one rank.
struct Call {
  View a;
  View b;
  View out;
  bool has_bias = false;

  Problem problem() const {
    const size_t row = a.shape.size() - 2;
    const auto matrix = [&](const View& view) {
      return Matrix{origin, DType::bfloat16, view.stride[row], view.stride[row + 1]};
    };
    const int64_t columns = b.shape[row + 1];
    const Matrix bias{origin, DType::bfloat16, 0, has_bias && columns > 1 ? 1 : 0};
    Problem problem{{.rows = a.shape[row],
                     .columns = columns,
                     .depth = b.shape[row],
                     .a = matrix(a),
                     .b = matrix(b),
                     .out = matrix(out),
                     .epilogue = {.bias = bias, .has_bias = has_bias}}};
    for (size_t axis = 0; axis < row; ++axis) {
      problem.batch.push_runs(a.shape[axis], b.shape[axis],
                              {a.stride[axis], b.stride[axis], out.stride[axis]});
    }
    problem.fold();
    return problem;
  }

  // Straight from the definition.
  void add_terms(Terms& terms, size_t axis = 0, Term at = {}) const {
    if (axis + 2 < a.shape.size()) {
      for (int64_t i = 0; i < out.shape[axis]; ++i) {
        const auto step = [&](const View& view) {
          return i / (out.shape[axis] / view.shape[axis]) * view.stride[axis];
        };
        add_terms(terms, axis + 1, {at[0] + step(out), at[1] + step(a), at[2] + step(b), 0});
      }
      return;
    }
    const auto step = [&](const View& view, int64_t row, int64_t column) {
      return row * view.stride[axis] + column * view.stride[axis + 1];
    };
    for (int64_t i = 0; i < out.shape[axis]; ++i) {
      for (int64_t j = 0; j < out.shape[axis + 1]; ++j) {
        for (int64_t k = 0; k < b.shape[axis]; ++k) {
          terms.insert({at[0] + step(out, i, j), at[1] + step(a, i, k), at[2] + step(b, k, j),
                        has_bias ? j : 0});
        }
      }
    }
  }

  Terms terms() const {
    Terms terms;
    add_terms(terms);
    return terms;
  }
};

// Small, with repeats on either side, and tensors whose axes may be permuted, reversed or padded.
Call random_call(std::mt19937& random) {
  const auto pick = [&](size_t count) { return static_cast<int>(random() % count); };
  const auto laid_out = [&](const Sizes& shape) {
    const int first = pick(shape.size());
    const int second = pick(3) == 0 ? pick(shape.size()) : first;
    Sizes stored = shape;
    stored[pick(shape.size())] += pick(4) == 0 ? 1 : 0;
    std::swap(stored[first], stored[second]);
    View view{shape, swapped(dense(stored), first, second).stride};
    view.stride[pick(shape.size())] *= pick(8) == 0 ? -1 : 1;
    return view;
  };
  Sizes a, b, out;
  for (int axis = pick(4); axis > 0; --axis) {
    const int64_t runs = 1 + pick(2);
    const bool a_repeats = pick(2) == 0;
    out.push_back(runs * (1 + pick(3)));
    a.push_back(a_repeats ? runs : out.back());
    b.push_back(a_repeats ? out.back() : runs);
  }
  const int64_t rows = 1 + pick(3), columns = 1 + pick(3), depth = 1 + pick(3);
  a.insert(a.end(), {rows, depth});
  b.insert(b.end(), {depth, columns});
  out.insert(out.end(), {rows, columns});
  return {laid_out(a), laid_out(b), laid_out(out), pick(3) == 0};
}

Terms terms_of(const Problem& problem) {
  Terms terms;
  for (int64_t index = 0; index < problem.batch.count(); ++index) {
    const Product p = problem.product(index);
    const Matrix& bias = p.epilogue.bias;
    for (int64_t i = 0; i < p.rows; ++i) {
      for (int64_t j = 0; j < p.columns; ++j) {
        for (int64_t k = 0; k < p.depth; ++k) {
          terms.insert({place(p.out.data) + p.out.offset(i, j), place(p.a.data) + p.a.offset(i, k),
                        place(p.b.data) + p.b.offset(k, j), place(bias.data) + bias.offset(i, j)});
        }
      }
    }
  }
  return terms;
}

// A product commutes, so transposed problems are compared with their factors in one order.
Terms commuted(const Terms& terms) {
  Terms result;
  for (const auto& [out, a, b, bias] : terms) {
    result.insert({out, std::min(a, b), std::max(a, b), bias});
  }
  return result;
}

// What BLAS does with a call, whose preconditions are checked on the way.
void add_terms(Terms& terms, const cuda::Gemm& gemm, const cuda::GemmData& data) {
  ASSERT_FALSE(gemm.out.transposed);
  const bool has_bias = gemm.bias_alignment != 0;
  ASSERT_TRUE(!has_bias || 2 * place(data.bias) % gemm.bias_alignment == 0);
  for (int64_t index = 0; index < gemm.batch; ++index) {
    const auto at = [&](const cuda::BlasLayout& layout, const void* first, int64_t row,
                        int64_t column) {
      if (layout.transposed) std::swap(row, column);
      const int64_t start = place(first) + index * layout.batch_stride;
      EXPECT_TRUE(row < layout.leading && layout.batch_stride >= 0 &&
                  2 * start % layout.alignment == 0);
      return start + row + column * layout.leading;
    };
    for (int64_t i = 0; i < gemm.m; ++i) {
      for (int64_t j = 0; j < gemm.n; ++j) {
        for (int64_t k = 0; k < gemm.k; ++k) {
          terms.insert({at(gemm.out, data.out, i, j), at(gemm.right, data.right, k, j),
                        at(gemm.left, data.left, i, k), has_bias ? place(data.bias) + i : 0});
        }
      }
    }
  }
}

std::vector<cuda::Gemm> gemms_of(const Call& call) {
  const GemmPlan plan(call.problem());
  EXPECT_STREQ(plan.refusal, nullptr);
  std::vector<cuda::Gemm> gemms;
  plan.for_each_call([&](const cuda::Gemm& gemm, const cuda::GemmData& /*data*/,
                         const Problem& /*part*/) { gemms.push_back(gemm); });
  return gemms;
}

TEST(MatmulProblem, FoldingAndTransposingKeepEveryTerm) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const Call call = random_call(random);
    const Terms terms = call.terms();
    ASSERT_EQ(terms_of(call.problem()), terms) << trial;
    ASSERT_EQ(commuted(terms_of(call.problem().transposed())), commuted(terms)) << trial;
  }
}

TEST(MatmulProblem, FoldsRepeatsOfBIntoRows) {
  const Problem problem =
      Call{dense({5, 6, 7, 16}), dense({1, 1, 16, 9}), dense({5, 6, 7, 9}), true}.problem();
  EXPECT_EQ(problem.batch.rank, 0);
  EXPECT_EQ(problem.first.rows, 5 * 6 * 7);
}

TEST(MatmulProblem, FoldsRepeatsOfAIntoColumns) {
  const Problem problem =
      Call{dense({2, 7, 16}), swapped(dense({6, 9, 16}), 1, 2), swapped(dense({6, 9, 7}), 1, 2)}
          .problem();
  EXPECT_EQ(problem.batch.count(), 2);
  EXPECT_EQ(problem.first.columns, 3 * 9);
}

TEST(MatmulGemmPlan, CallsHoldEveryTerm) {
  std::mt19937 random(2);
  int served = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const Call call = random_call(random);
    const GemmPlan plan(call.problem());
    if (plan.refusal != nullptr) continue;
    ++served;
    Terms terms;
    plan.for_each_call([&](const cuda::Gemm& gemm, const cuda::GemmData& data,
                           const Problem& /*part*/) { add_terms(terms, gemm, data); });
    ASSERT_EQ(commuted(terms), commuted(call.terms())) << trial;
  }
  EXPECT_GT(served, 1000);
}

TEST(MatmulGemmPlan, PiecesHoldEveryTermAndStayWithinTheirSpan) {
  std::mt19937 random(3);
  int cut = 0;
  for (int trial = 0; trial < 10000; ++trial) {
    const Call call = random_call(random);
    const int64_t span_limit = 4 + trial % 40;
    const GemmPlan plan(call.problem(), span_limit);
    if (plan.refusal != nullptr) continue;
    cut += plan.piece.rows < plan.first.rows || plan.piece.columns < plan.first.columns ? 1 : 0;
    Terms terms;
    plan.for_each_call(
        [&](const cuda::Gemm& gemm, const cuda::GemmData& data, const Problem& part) {
          Terms own;
          add_terms(own, gemm, data);
          EXPECT_EQ(terms_of(part), own) << trial;
          const Term start{place(data.out), place(data.right), place(data.left)};
          for (const Term& term : own) {
            for (int tensor = 0; tensor < 3; ++tensor) {
              EXPECT_LT(2 * (term[tensor] - start[tensor] + 1), span_limit) << trial;
            }
          }
          terms.merge(own);
        });
    ASSERT_EQ(commuted(terms), commuted(call.terms())) << trial;
  }
  EXPECT_GT(cut, 200);
}

TEST(MatmulGemmPlan, CutsRowsButNeverTheDepth) {
  constexpr int64_t tokens = 20000, words = 128256;
  const View logits = dense({tokens, words});
  const GemmPlan forward(Call{dense({tokens, 64}), dense({64, words}), logits}.problem());
  EXPECT_STREQ(forward.refusal, nullptr);
  EXPECT_EQ(forward.piece.rows, 8192);
  EXPECT_EQ(forward.piece.columns, words);
  const GemmPlan backward(Call{dense({64, tokens}), logits, dense({64, words})}.problem());
  EXPECT_THAT(backward.refusal, HasSubstr("under 2 GiB"));
}

TEST(MatmulGemmPlan, GroupedScoresAreTheCallThatFoldingByHandGives) {
  for (const int64_t rows : {1, 512}) {
    const Call grouped{dense({3, 8, 4, rows, 128}), swapped(dense({3, 8, 1, 200, 128}), 3, 4),
                       dense({3, 8, 4, rows, 200})};
    const cuda::Gemm folded{.m = 200,
                            .n = 4 * rows,
                            .k = 128,
                            .batch = 24,
                            .left = {DType::bfloat16, true, 128, int64_t{200} * 128, 16},
                            .right = {DType::bfloat16, false, 128, 4 * rows * 128, 16},
                            .out = {DType::bfloat16, false, 200, 4 * rows * 200, 16}};
    EXPECT_EQ(gemms_of(grouped), std::vector{folded});
  }
}

TEST(MatmulGemmPlan, CutsLongBatches) {
  const auto gemms = gemms_of({dense({65537, 1, 1}), dense({65537, 1, 1}), dense({65537, 1, 1})});
  ASSERT_EQ(gemms.size(), 2);
  EXPECT_EQ(gemms[0].batch, 65535);
  EXPECT_EQ(gemms[1].batch, 2);
}

TEST(MatmulGemmPlan, LoopsOverLargeProductsOnly) {
  const auto heads_second = [](int64_t tokens) {
    const View heads = swapped(dense({6, tokens, 8, 64}), 1, 2);
    return Call{heads, swapped(heads, 2, 3), dense({6, 8, tokens, tokens})};
  };
  EXPECT_EQ(GemmPlan(heads_second(1024).problem()).looped.count(), 6);
  EXPECT_THAT(GemmPlan(heads_second(16).problem()).refusal, HasSubstr("many small calls"));
}

#ifdef TREADLE_WITH_CUDA
TEST(MatmulDispatch, PrefersCublasLtWhereItServes) {
  Device gpu{.id = {TREADLE_CUDA, 0},
             .compute_capability = 80,
             .code_version = 80,
             .multiprocessors = 108,
             .has_cublaslt = true};
  const auto chosen = [&](const Problem& problem) {
    return select_kernel(kernels(), problem, gpu, nullptr).name;
  };
  const Problem plain = Call{dense({80, 16}), dense({16, 72}), dense({80, 72}), true}.problem();
  EXPECT_STREQ(chosen(plain), "cublaslt");
  EXPECT_EQ(cublaslt.workspace_bytes(plain, gpu), 4 << 20);

  std::array<Problem, 10> refused;
  refused.fill(plain);
  refused[0].first.depth = 0;
  refused[1].first.a.column_stride = 2;
  refused[2].first.b.row_stride = -72;
  refused[3].first.a.row_stride = 15;
  refused[4].first.epilogue.bias.dtype = DType::float32;
  refused[5].first.epilogue.bias.column_stride = 2;
  refused[6].first.rows = int64_t{1} << 31;
  refused[7].first.a.dtype = DType::float32;
  refused[8].first.epilogue.has_activation = true;
  refused[9].first.epilogue.alpha = 0;
  for (const Problem& problem : refused) {
    EXPECT_STREQ(chosen(problem), problem.first.rows > 80 ? "cuda_tiled_dense" : "cuda_tiled");
  }

  const View square = dense({2048, 2048});
  const Problem large = Call{square, square, square}.problem();
  Problem activated = large, narrowed = large;
  activated.first.epilogue.has_activation = true;
  narrowed.first.a.dtype = DType::float32;
  narrowed.first.precision = Precision::narrow;
  EXPECT_STREQ(chosen(activated), "cuda_staged");
  EXPECT_STREQ(chosen(narrowed), "cuda_staged");

  gpu.has_cublaslt = false;
  EXPECT_STREQ(chosen(activated), "cuda_tiled_dense");
  EXPECT_STREQ(chosen(narrowed), "cuda_staged");
  EXPECT_STREQ(chosen(plain), "cuda_tiled");
  EXPECT_THAT(cublaslt.refusal(plain, gpu), HasSubstr("libcublasLt"));
}
#endif

TEST(MatmulTile, ChunksCoverAStageOnce) {
  for (const int width : {4, 8}) {
    for (const bool along_depth : {false, true}) {
      const int depth = tile::line_chunks * width;
      std::vector<int> visits(static_cast<size_t>(tile::lines) * depth);
      for (int index = 0; index < tile::threads * tile::thread_chunks; ++index) {
        tile::Position at = tile::chunk_start(index, width, along_depth);
        for (int e = 0; e < width; ++e, ++(along_depth ? at.depth : at.line)) {
          ASSERT_LT(at.depth, depth);
          ++visits.at(at.line * depth + at.depth);
        }
      }
      EXPECT_THAT(visits, testing::Each(1));
    }
  }
}

// In mma.m16n8k16, lane 4 g + t feeds rows g and g + 8 and column g, at steps of depth that depend
// on t alone, and receives columns 2 t and 2 t + 1 of rows g and g + 8.
TEST(MatmulTile, EachSumIsFedItsOwnRowAndColumn) {
  std::set<std::pair<int, int>> summed;
  for (int index = 0; index < tile::threads; ++index) {
    const tile::Thread thread{index};
    const int warp = index / 32, g = index % 32 / 4, t = index % 4;
    for (int side = 0; side < 2 * tile::thread_rows * tile::fragment_columns; ++side) {
      const int i = side % tile::thread_rows, n = side / tile::thread_rows;
      std::set<int> chunks;
      for (int feeder = 0; feeder < 8; ++feeder) {
        const tile::Thread of_a{32 * warp + 4 * g + feeder % 4};
        const tile::Thread of_b{32 * warp + 4 * (2 * t + n % 2) + feeder % 4};
        ASSERT_EQ(of_a.row(i), thread.row(i));
        ASSERT_EQ(of_b.fed_column(n / 2), thread.column(n / 2) + n % 2);
        ASSERT_EQ(of_a.fed_chunk(feeder / 4), of_b.fed_chunk(feeder / 4));
        chunks.insert(of_a.fed_chunk(feeder / 4));
      }
      ASSERT_THAT(chunks, testing::ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
      summed.emplace(thread.row(i), thread.column(n / 2) + n % 2);
    }
  }
  EXPECT_EQ(summed.size(), tile::lines * tile::lines);
  EXPECT_EQ(*summed.rbegin(), std::pair(tile::lines - 1, tile::lines - 1));
}

TEST(MatmulDivision, CoversOutAndKeepsThreadsBusy) {
  for (const int threads : {1, 2, 7, 12, 16, 64}) {
    for (const int64_t rows : {17, 512, 4096}) {
      for (const int64_t columns : {2048, 11008, 14336}) {
        const Division coarsest{
            1, {rows, 4, ceil_div(rows, 512)}, {columns, 32, ceil_div(columns, 512)}};
        const Division division = coarsest.shared_among(threads);
        for (const Cut& cut : {division.rows, division.columns}) {
          EXPECT_EQ(cut.start(cut.parts), cut.size);
          EXPECT_GT(cut.length(cut.parts - 1), 0);
          EXPECT_LE(cut.length(0), 512);
        }
        const int64_t busiest = ceil_div(division.tasks(), threads) * division.rows.length(0) *
                                division.columns.length(0);
        EXPECT_LE(10 * busiest * threads, (threads > 16 || rows < 512 ? 12 : 11) * rows * columns)
            << threads << " threads, " << rows << " x " << columns;
      }
    }
  }
}

TEST(MatmulTileGrid, NumbersEachTileOnce) {
  for (const int64_t rows : {1, 64, 65, 16 * 64, 16 * 64 + 1, 37 * 64}) {
    const Problem problem =
        Call{dense({3, rows, 2}), dense({3, 2, 130}), dense({3, rows, 130})}.problem();
    const TileGrid grid(problem, 64);
    std::set<std::array<int64_t, 3>> places;
    for (int64_t index = 0; index < grid.tiles; ++index) {
      const auto [product, row, column] = grid.place(index);
      ASSERT_TRUE(product < 3 && row < rows && column < 130 && row % 64 == 0 && column % 64 == 0);
      places.insert({product, row, column});
    }
    EXPECT_EQ(places.size(), 3 * ceil_div(rows, 64) * 3);
  }
}

TEST(MatmulSumTile, KeepsRunsWholeAndSpreadsAFragmentOverTheBanks) {
  using Tile = SumTile<64>;
  std::set<int> offsets;
  for (int row = 0; row < 64; ++row) {
    for (int column = 0; column < 64; ++column) {
      ASSERT_EQ(Tile::offset(row, column), Tile::offset(row, column / 8 * 8) + column % 8);
      offsets.insert(Tile::offset(row, column));
    }
  }
  EXPECT_EQ(offsets.size(), 64 * 64);
  EXPECT_EQ(*offsets.rbegin(), 64 * 64 - 1);

  std::set<int> banks;
  for (int at = 0; at < 32; ++at) banks.insert(Tile::offset(12 + at / 8, 40 + at % 8) % 32);
  EXPECT_EQ(banks.size(), 32);
}

}  // namespace
}  // namespace treadle::matmul
