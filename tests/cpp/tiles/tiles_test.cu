// Each tile verb alone, on values that make its result exact.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "cuda/copy.cuh"
#include "cuda/mma.cuh"
#include "cuda/parked.cuh"
#include "device_array.cuh"

namespace treadle::cuda {
namespace {

using Tiles = GpuTest;

constexpr int block_threads = 128;
constexpr uint16_t stale = 0xffff;

__global__ void report_architecture(int* architecture) {
#ifdef __CUDA_ARCH__
  *architecture = __CUDA_ARCH__;
#endif
}

// Kernels are refused by what the driver says of their code.
TEST_F(Tiles, TheDriverNamesTheCodeThatRuns) {
  const DeviceArray<int> architecture({0});
  report_architecture<<<1, 1>>>(architecture.data());
  EXPECT_EQ(architecture.read()[0], 10 * version_of(report_architecture));
#ifdef TREADLE_TURING_CODE
  EXPECT_EQ(architecture.read()[0], 750);
#endif
}

struct Copy {
  int first;  // element of the buffer
  int row_stride;
  int column_stride;
  int columns;
  int slide;
  RowRange rows;
};

template <class Tile>
__global__ void copy_tile(const uint16_t* buffer, Copy copy, bool in_chunks, uint16_t* result) {
  __shared__ Tile tile;
  for (unsigned at = threadIdx.x; at < sizeof tile; at += block_threads) tile.bytes[at] = 0xff;
  __syncthreads();

  TileReader<block_threads, Tile> reader(buffer + copy.first, copy.row_stride, copy.columns);
  reader.slide(copy.slide);
  if (in_chunks) {
    reader.start_copy(tile, copy.rows);
  } else {
    reader.gather(tile, copy.rows, copy.column_stride);
  }
  finish_copies();

  for (int at = threadIdx.x; at < Tile::rows * Tile::columns; at += block_threads) {
    const uint32_t offset = Tile::offset(at / Tile::columns, at % Tile::columns);
    result[at] = *reinterpret_cast<const uint16_t*>(tile.bytes + offset);
  }
}

template <class Tile>
void expect_copy(const Copy& copy, bool in_chunks) {
  std::vector<uint16_t> buffer(stale - 1);
  std::iota(buffer.begin(), buffer.end(), 1);
  std::vector<uint16_t> expected(Tile::rows * Tile::columns);
  for (int row = std::max(copy.rows.begin, 0); row < std::min(copy.rows.end, Tile::rows); ++row) {
    for (int column = 0; column < std::min(copy.columns, Tile::columns); ++column) {
      expected[row * Tile::columns + column] = buffer.at(
          copy.first + (copy.slide + row) * copy.row_stride + column * copy.column_stride);
    }
  }
  const DeviceArray source(buffer);
  const DeviceArray result(std::vector(expected.size(), stale));
  copy_tile<Tile><<<1, block_threads>>>(source.data(), copy, in_chunks, result.data());
  EXPECT_EQ(result.read(), expected) << Tile::columns << " columns from " << copy.columns
                                     << ", rows " << copy.rows.begin << " to " << copy.rows.end;
}

void expect_copies(Copy copy, bool in_chunks) {
  for (const RowRange rows : {RowRange{0, 64}, {-5, 1000}, {0, 1}, {17, 50}, {63, 64}, {0, -3}}) {
    copy.rows = rows;
    expect_copy<SwizzledTile<64, 96>>(copy, in_chunks);
    expect_copy<SwizzledTile<64, 128>>(copy, in_chunks);
  }
}

TEST_F(Tiles, ACopyInChunksZeroesWhatItIsNotGiven) {
  for (const int columns : {8, 40, 64, 72, 128, 136}) expect_copies({8, 136, 1, columns, 64}, true);
  expect_copies({0, 0, 1, 128, 64}, true);
  expect_copies({32000, -128, 1, 128, 3}, true);
}

TEST_F(Tiles, AGatherTakesAnyLayout) {
  for (const int columns : {1, 2, 59, 111, 129}) expect_copies({3, 131, 1, columns, 64}, false);
  expect_copies({1, 1, 201, 128, 64}, false);
  expect_copies({32000, -3, -200, 95, 5}, false);
  expect_copies({5, 7, 0, 128, 0}, false);
}

// The matrices of a product, by rows: sums[height x width] += a[height x depth] b[depth x width].
constexpr int strips = 2;
constexpr int height = strips * fragment_rows;
constexpr int depth = 96;
constexpr int width = 64;

// Calls `visit(value, index)` for a lane's values of a strip, with their places in a dense matrix.
template <int columns, class Visitor>
__device__ void for_each_value(Sums<columns>& sums, int strip, const Visitor& visit) {
#pragma unroll
  for (int row = 0; row < rows_per_lane; ++row) {
#pragma unroll
    for (int i = 0; i < sums.per_row; ++i) {
      const int column = i / 2 * 8 + 2 * lane_in_quad() + i % 2;
      visit(sums(row, i), (strip * fragment_rows + fragment_row(row)) * columns + column);
    }
  }
}

template <class Element, class Tile>
__device__ void fill(Tile& tile, const float* values, int row_stride, int column_stride) {
  for (int at = threadIdx.x; at < Tile::rows * Tile::columns; at += warp_size) {
    const int row = at / Tile::columns;
    const int column = at % Tile::columns;
    *reinterpret_cast<Element*>(tile.bytes + Tile::offset(row, column)) =
        static_cast<Element>(values[row * row_stride + column * column_stride]);
  }
}

enum class Left { rounded_sums, loaded_operand, shared_memory };

template <class Element>
__global__ void multiply(const float* a, const float* b, float* result, Left left, Right right) {
  __shared__ SwizzledTile<height, depth> a_tile;
  __shared__ SwizzledTile<depth, width> b_tile;
  __shared__ SwizzledTile<width, depth> transposed_tile;
  fill<Element>(a_tile, a, depth, 1);
  fill<Element>(b_tile, b, width, 1);
  fill<Element>(transposed_tile, b, 1, width);
  __syncthreads();

  Operand<Element, depth> operands[strips];
  Sums<width> sums[strips];
#pragma unroll
  for (int strip = 0; strip < strips; ++strip) {
    Sums<depth> values;
    for_each_value(values, strip, [&](float& value, int at) { value = a[at]; });
    operands[strip].round_from(values);
    if (left == Left::loaded_operand) load_operand(operands[strip], a_tile, strip * fragment_rows);
    for_each_value(sums[strip], strip, [&](float& value, int at) { value = result[at]; });
  }

  const auto a_square = [&](int strip, int column) {
    if (left != Left::shared_memory) return square_of(operands[strip], column);
    return Squares(a_tile, strip * fragment_rows).load<Element>(0, column);
  };
  if (right == Right::as_is) {
    add_product<Element, Right::as_is>(sums, a_square, b_tile);
  } else {
    add_product<Element, Right::transposed>(sums, a_square, transposed_tile);
  }

#pragma unroll
  for (int strip = 0; strip < strips; ++strip) {
    for_each_value(sums[strip], strip, [&](float value, int at) { result[at] = value; });
  }
}

std::vector<float> small_integers(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 199) - 99;
  return values;
}

template <class Element>
void expect_product(Left left, Right right) {
  const auto a = small_integers(height * depth, 1);
  const auto b = small_integers(depth * width, 2);
  auto expected = small_integers(height * width, 3);
  const DeviceArray result(expected);
  for (int at = 0; at < height * width; ++at) {
    for (int k = 0; k < depth; ++k) {
      expected[at] += a[at / width * depth + k] * b[k * width + at % width];
    }
  }
  const DeviceArray device_a(a);
  const DeviceArray device_b(b);
  multiply<Element><<<1, warp_size>>>(device_a.data(), device_b.data(), result.data(), left, right);
  EXPECT_EQ(result.read(), expected);
}

class Products : public GpuTest {
 protected:
  static void expect_products(Left left, Right right) {
    expect_product<Float16>(left, right);
    if (version_of(multiply<BFloat16>) >= 80) expect_product<BFloat16>(left, right);
  }
};

TEST_F(Products, OfRoundedSumsAndATile) { expect_products(Left::rounded_sums, Right::as_is); }

TEST_F(Products, OfRegistersAndATransposedTile) {
  expect_products(Left::loaded_operand, Right::transposed);
}

TEST_F(Products, OfTwoTiles) { expect_products(Left::shared_memory, Right::transposed); }

// Every lane reports the sum and the maximum of both of its rows.
__global__ void reduce_rows(const float* matrix, float2* results) {
  Sums<width> values;
  for_each_value(values, 0, [&](float& value, int at) { value = matrix[at]; });
#pragma unroll
  for (int row = 0; row < rows_per_lane; ++row) {
    const auto add = [](float a, float b) { return a + b; };
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    results[fragment_row(row) * quad_size + lane_in_quad()] = {
        reduce_quad(reduce_lane(values, row, add), add),
        reduce_quad(reduce_lane(values, row, larger), larger)};
  }
}

TEST_F(Tiles, EveryLaneOfARowGetsItsSumAndMaximum) {
  const auto matrix = small_integers(fragment_rows * width, 4);
  const DeviceArray source(matrix);
  const DeviceArray results(std::vector<float2>(fragment_rows * quad_size));
  reduce_rows<<<1, warp_size>>>(source.data(), results.data());
  const auto got = results.read();
  for (size_t at = 0; at < got.size(); ++at) {
    const auto row = matrix.begin() + at / quad_size * width;
    EXPECT_EQ(got[at].x, std::accumulate(row, row + width, 0.0F)) << at;
    EXPECT_EQ(got[at].y, *std::max_element(row, row + width)) << at;
  }
}

template <class Element>
__global__ void round_pairs(const float* values, uint32_t* pairs) {
  const float low = values[2 * threadIdx.x];
  const float high = values[2 * threadIdx.x + 1];
  pairs[threadIdx.x] = pack_pair<Element>(low, high);
}

template <class Element>
void expect_rounding() {
  // Ties for both types, then subnormals, overflows and values that are no numbers.
  std::vector<float> values{0,           1,       1 + 0x1p-11F, 1 + 0x3p-11F, 1 + 0x1p-8F,
                            1 + 0x3p-8F, 0.1F,    0x3p-25F,     1e-39F,       65519,
                            65520,       3.4e38F, INFINITY,     NAN};
  for (size_t at = values.size(); at-- > 0;) values.push_back(-values[at]);
  const DeviceArray source(values);
  const DeviceArray result(std::vector<Element>(values.size()));
  round_pairs<Element>
      <<<1, values.size() / 2>>>(source.data(), reinterpret_cast<uint32_t*>(result.data()));
  const auto got = result.read();
  for (size_t at = 0; at < values.size(); ++at) {
    const auto wanted = static_cast<Element>(values[at]);
    if (std::isnan(values[at])) {
      EXPECT_TRUE(std::isnan(static_cast<float>(got[at])));
    } else {
      EXPECT_EQ(static_cast<float>(got[at]), static_cast<float>(wanted)) << values[at];
    }
  }
}

TEST_F(Tiles, PairsRoundToNearestEven) {
  expect_rounding<Float16>();
  expect_rounding<BFloat16>();
}

__global__ void park(int4 value, int4* results) { results[threadIdx.x] = Parked(value).get(); }

TEST_F(Tiles, EveryLaneGetsAParkedValueBack) {
  const DeviceArray results{std::vector<int4>(block_threads)};
  park<<<1, block_threads>>>({7, -1, 0, 1 << 30}, results.data());
  for (const int4& got : results.read()) {
    ASSERT_EQ((std::vector{got.x, got.y, got.z, got.w}), (std::vector{7, -1, 0, 1 << 30}));
  }
}

__global__ void store_part(const float* matrix, int rows, int columns, Float16* result) {
  Sums<width> values;
  for_each_value(values, 0, [&](float& value, int at) { value = matrix[at]; });
  Operand<Float16, width> rounded;
  rounded.round_from(values);
  store_rows(rounded, result, width, rows, columns);
}

TEST_F(Tiles, AStoreWritesOnlyItsRowsAndColumns) {
  constexpr float unwritten = 1000;
  const auto matrix = small_integers(fragment_rows * width, 5);
  const DeviceArray source(matrix);
  for (const auto& [rows, columns] : {std::pair{16, 64}, {100, 40}, {9, 8}, {1, 56}, {-2, 64}}) {
    const DeviceArray result(std::vector(matrix.size(), Float16(unwritten)));
    store_part<<<1, warp_size>>>(source.data(), rows, columns, result.data());
    const auto got = result.read();
    for (int at = 0; at < fragment_rows * width; ++at) {
      const bool is_written = at / width < rows && at % width < columns;
      ASSERT_EQ(static_cast<float>(got[at]), is_written ? matrix[at] : unwritten) << at;
    }
  }
}

}  // namespace
}  // namespace treadle::cuda
