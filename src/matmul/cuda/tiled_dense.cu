// The portable tensor-core kernel for dense, aligned 16-bit operands. A block sums a 128 x 128 tile
// of out: while it multiplies one stage of the depth, cp.async fills the other.
#include <algorithm>
#include <limits>

#include "cuda/copy.cuh"
#include "cuda/mma.cuh"
#include "matmul/cuda/alignment.h"
#include "matmul/cuda/results.cuh"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

using cuda::Right;

constexpr int side = 128;
constexpr int stage_depth = 64;
constexpr int threads = 128;

template <Right right>
struct Stage {
  using A = cuda::SwizzledTile<side, stage_depth>;
  using B = std::conditional_t<right == Right::as_is, cuda::SwizzledTile<stage_depth, side>, A>;

  A a;
  B b;
};

template <Right right>
union Shared {
  Stage<right> stages[2];
  SumTile<side> sums;
};

// Starts to copy the part of a [rows, columns] matrix that begins at (row, column).
template <class Tile>
__device__ __forceinline__ void start_copy(Tile& tile, const Matrix& matrix, int64_t rows,
                                           int64_t columns, int64_t row, int64_t column) {
  const auto* first =
      reinterpret_cast<const uint16_t*>(matrix.data) + row * matrix.row_stride + column;
  const auto width = static_cast<int>(min(columns - column, int64_t{Tile::columns}));
  const auto height = static_cast<int>(min(rows - row, int64_t{Tile::rows}));
  cuda::TileReader<threads, Tile>(first, matrix.row_stride, width).start_copy(tile, {0, height});
}

template <Right right>
__device__ __forceinline__ void start_stage(Stage<right>& stage, const Product& product,
                                            const TilePlace& place, int64_t k) {
  start_copy(stage.a, product.a, product.rows, product.depth, place.first_row, k);
  if constexpr (right == Right::as_is) {
    start_copy(stage.b, product.b, product.depth, product.columns, k, place.first_column);
  } else {
    start_copy(stage.b, product.b.transposed(), product.columns, product.depth, place.first_column,
               k);
  }
}

template <class Element, Right right>
__global__ void __launch_bounds__(threads, 2)
    tiled_dense(const __grid_constant__ Problem problem, const __grid_constant__ TileGrid grid) {
#if __CUDA_ARCH__ >= 800
  constexpr int warp_rows = side / (threads / cuda::warp_size);
  constexpr int strips = warp_rows / cuda::fragment_rows;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<right>*>(memory);
  const TilePlace place = grid.place(blockIdx.x);
  const Product product = problem.product(place.product);
  const int first_row = threadIdx.x / cuda::warp_size * warp_rows;

  // The first pass only copies, and the last only multiplies.
  cuda::Sums<side> sums[strips]{};
  int filling = 0;
#pragma unroll 1
  for (int64_t k = 0; k < product.depth + stage_depth; k += stage_depth, filling ^= 1) {
    if (k < product.depth) start_stage(shared.stages[filling], product, place, k);
    if (k > 0) {
      const Stage<right>& stage = shared.stages[filling ^ 1];
      const cuda::Squares a(stage.a, first_row);
      const auto left = [&](int strip, int column) {
        return a.template load<Element>(strip * cuda::fragment_rows, column);
      };
      cuda::add_product<Element, right>(sums, left, stage.b);
    }
    cuda::finish_copies();
  }

#pragma unroll
  for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
#pragma unroll
      for (int i = 0; i < cuda::Sums<side>::per_row; i += 2) {
        put_pair(shared.sums, first_row + strip * cuda::fragment_rows + cuda::fragment_row(row),
                 cuda::quad_size * i + 2 * cuda::lane_in_quad(),
                 {sums[strip](row, i), sums[strip](row, i + 1)});
      }
    }
  }
  __syncthreads();
  write_results<threads>(product, place, shared.sums);
#endif
}

constexpr int shared_bytes = sizeof(Shared<Right::as_is>);
static_assert(shared_bytes == sizeof(Shared<Right::transposed>));

template <Right right>
auto kernel_for(DType dtype) {
  return dtype == DType::float16 ? tiled_dense<cuda::Float16, right>
                                 : tiled_dense<cuda::BFloat16, right>;
}

// Whether each row of each of an operand's matrices is a run of whole, aligned chunks.
bool has_rows_of_chunks(const Matrix& matrix, int64_t columns, const Batch& batch,
                        int64_t Offsets::*operand) {
  return has_aligned_rows(matrix, side, batch, operand) && columns % cuda::chunk_columns == 0 &&
         std::abs(matrix.row_stride) <= std::numeric_limits<int>::max();
}

bool takes_b_as_is(const Problem& problem) {
  return has_rows_of_chunks(problem.first.b, problem.first.columns, problem.batch, &Offsets::b);
}

const char* refuse(const Problem& problem, const Device& device) {
  const Product& product = problem.first;
  if (device.code_version < 80) return "needs code for sm_80 or later";
  if (product.is_mixed() || product.a.dtype == DType::float32) return "needs 16-bit operands";
  if (!has_rows_of_chunks(product.a, product.depth, problem.batch, &Offsets::a)) {
    return "needs a's rows to be dense, aligned multiples of 16 bytes";
  }
  if (!takes_b_as_is(problem) &&
      !has_rows_of_chunks(product.b.transposed(), product.depth, problem.batch, &Offsets::b)) {
    return "needs b's rows or columns to be dense, aligned multiples of 16 bytes";
  }
  const bool fits_grid = TileGrid(problem, side).tiles <= std::numeric_limits<int>::max();
  return fits_grid ? nullptr : "needs fewer than 2^31 tiles";
}

// Otherwise the smaller tiles of `cuda_tiled` waste less, or occupy more multiprocessors.
bool suits(const Problem& problem, const Device& device) {
  return std::min(problem.first.rows, problem.first.columns) > side / 2 &&
         2 * TileGrid(problem, side).tiles >= device.multiprocessors;
}

void prepare() {
  if (cuda::code_version() < 80) return;
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    cuda::load_kernel(kernel_for<Right::as_is>(dtype), shared_bytes);
    cuda::load_kernel(kernel_for<Right::transposed>(dtype), shared_bytes);
  }
}

void run(const Problem& problem, const Launch& launch) {
  const DType dtype = problem.first.a.dtype;
  const TileGrid tiles(problem, side);
  const cuda::Grid grid{.blocks = static_cast<unsigned>(tiles.tiles),
                        .threads = threads,
                        .shared_bytes = shared_bytes};
  const auto kernel = takes_b_as_is(problem) ? kernel_for<Right::as_is>(dtype)
                                             : kernel_for<Right::transposed>(dtype);
  cuda::launch_kernel(kernel, grid, launch, problem, tiles);
}

}  // namespace

const Kernel<Problem> cuda_tiled_dense{.name = "cuda_tiled_dense",
                                       .target = Target::cuda,
                                       .refuse = refuse,
                                       .suits = suits,
                                       .prepare = prepare,
                                       .run = run};

}  // namespace treadle::matmul
