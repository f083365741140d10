// Hopper's tile verbs alone, on values that make their results exact.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "cuda/sm90/bulk.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "device_array.cuh"

namespace treadle::cuda::sm90 {
namespace {

class HopperTiles : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (IsSkipped()) return;
    int major = 0;
    succeed(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    if (major != 9) GTEST_SKIP() << "needs Hopper";
  }
};

std::vector<float> small_integers(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 199) - 99;
  return values;
}

constexpr int side = 64;
constexpr int wide = 2 * side;
using TallTile = SwizzledTile<wide, side>;
using WideTile = SwizzledTile<side, wide>;

__device__ int warp_row() { return static_cast<int>(threadIdx.x / warp_size) * fragment_rows; }

// Calls `visit(value, index)` for a lane's values, with their places in a dense matrix.
template <int columns, class Visitor>
__device__ void for_each_value(Sums<columns>& sums, const Visitor& visit) {
#pragma unroll
  for (int row = 0; row < rows_per_lane; ++row) {
#pragma unroll
    for (int i = 0; i < sums.per_row; ++i) {
      const int column = i / 2 * 8 + 2 * lane_in_quad() + i % 2;
      visit(sums(row, i), (warp_row() + fragment_row(row)) * columns + column);
    }
  }
}

template <class Tile>
__device__ Float16& element(Tile& tile, int index) {
  return *reinterpret_cast<Float16*>(tile.bytes +
                                     Tile::offset(index / Tile::columns, index % Tile::columns));
}

__global__ void transpose(const float* matrix, float* result) {
  __shared__ TallTile tile;
  Sums<wide> values;
  for_each_value(values, [&](float& value, int at) { value = matrix[at]; });
  Operand<Float16, wide> operand;
  operand.round_from(values);
  store_transposed(operand, tile, warp_row());
  __syncthreads();
  for (int at = threadIdx.x; at < wide * side; at += warpgroup_size) result[at] = element(tile, at);
}

TEST_F(HopperTiles, AnOperandIsStoredTransposed) {
  const auto matrix = small_integers(side * wide, 1);
  std::vector<float> expected(matrix.size());
  for (int at = 0; at < side * wide; ++at) expected[at % wide * side + at / wide] = matrix[at];
  const DeviceArray source(matrix);
  const DeviceArray result(std::vector<float>(matrix.size()));
  transpose<<<1, warpgroup_size>>>(source.data(), result.data());
  EXPECT_EQ(result.read(), expected);
}

struct Factors {
  TallTile a[2];
  WideTile b[2];
};

// `a` is [part, row, depth] and `b` is [part, depth, column].
__global__ void multiply(const float* a, const float* b, int first_row, int panel, float* result) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& factors = *reinterpret_cast<Factors*>(memory);
  for (int at = threadIdx.x; at < wide * wide; at += warpgroup_size) {
    element(factors.a[at / (side * wide)], at % (side * wide)) = a[at];
    element(factors.b[at / (side * wide)], at % (side * wide)) = b[at];
  }
  ptx::fence_proxy_async(ptx::space_shared);
  __syncthreads();

  Sums<side> sums;
  begin_products();
  start_product<Float16>(sums, factors.a, first_row, factors.b, panel);
  wait_for_product<0>(sums);
  for_each_value(sums, [&](float value, int at) { result[at] = value; });
}

TEST_F(HopperTiles, TwoTilesInPartsGiveAnySquareOfTheirProduct) {
  const auto a = small_integers(wide * wide, 2);
  const auto b = small_integers(wide * wide, 3);
  const DeviceArray device_a(a);
  const DeviceArray device_b(b);
  succeed(
      cudaFuncSetAttribute(multiply, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Factors)));
  for (const auto& [first_row, panel] : {std::pair{0, 0}, {side, 0}, {0, 1}}) {
    std::vector<float> expected(side * side);
    for (int at = 0; at < side * side; ++at) {
      for (int k = 0; k < wide; ++k) {
        expected[at] += a[(k / side * wide + first_row + at / side) * side + k % side] *
                        b[k * wide + panel * side + at % side];
      }
    }
    const DeviceArray result(std::vector<float>(expected.size()));
    multiply<<<1, warpgroup_size, sizeof(Factors)>>>(device_a.data(), device_b.data(), first_row,
                                                     panel, result.data());
    EXPECT_EQ(result.read(), expected) << "from row " << first_row << ", panel " << panel;
  }
}

constexpr int run_length = 4096;

// Blocks of one thread draw numbers. The first stores its own, the others add theirs in order, and
// each reports the sums that it found.
__global__ void relay(unsigned* counters, float* sums, float* found) {
  __shared__ alignas(16) float own[run_length], earlier[run_length];
  __shared__ Barrier loaded;
  loaded.init(1);
  publish_barriers();
  const unsigned number = atomicAdd(&counters[0], 1);
  for (int at = 0; at < run_length; ++at) own[at] = static_cast<float>(number + at);
  ptx::fence_proxy_async(ptx::space_shared);

  wait_for_counter(&counters[1], number);
  if (number == 0) {
    start_bulk_store(sums, own, sizeof own);
  } else {
    loaded.arrive_expecting(sizeof earlier);
    start_bulk_load(earlier, sums, sizeof earlier, loaded);
    loaded.wait(0);
    start_bulk_add(sums, own, sizeof own);
  }
  publish_bulk_writes(&counters[1], number + 1);
  for (int at = 0; at < run_length; ++at) {
    found[number * run_length + at] = number == 0 ? 0 : earlier[at];
  }
}

TEST_F(HopperTiles, ACounterOrdersTheAdditionsOfBlocks) {
  constexpr int blocks = 200;
  const DeviceArray counters(std::vector<unsigned>(2));
  const DeviceArray sums(std::vector<float>(run_length, -1));
  const DeviceArray found(std::vector<float>(blocks * run_length, -1));
  relay<<<blocks, 1>>>(counters.data(), sums.data(), found.data());
  const auto got = found.read();
  for (int at = 0; at < blocks * run_length; ++at) {
    const int before = at / run_length;
    ASSERT_EQ(got[at], before * (before - 1) / 2 + before * (at % run_length)) << at;
  }
}

}  // namespace
}  // namespace treadle::cuda::sm90
