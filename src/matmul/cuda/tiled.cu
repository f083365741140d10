// The GPU kernel for any dtypes, strides and repeats. Each block sums one tile of out, a stage of
// the depth at a time: while it multiplies one stage from shared memory, the next is on its way to
// registers. Stages hold a 16-bit type for the tensor cores, or else floats.
#include <algorithm>
#include <cstdint>

#include "cuda/instructions.cuh"
#include "cuda/launch.cuh"
#include "matmul/cuda/results.cuh"
#include "matmul/cuda/tile.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

using cuda::BFloat16;
using cuda::Float16;

// Blocks stride over any tiles beyond these.
constexpr int64_t max_blocks = 1 << 20;

// Left to choose, ptxas spills registers to fit more blocks.
template <class Element>
constexpr int least_blocks = sizeof(Element) == 4 ? 2 : 3;

using Chunk = uint4;
using Stage = Chunk[tile::lines][tile::padded_line_chunks];

union Shared {
  struct {
    Stage a;
    Stage b;
  } stages;
  SumTile<tile::lines> sums;
};

// A thread's sums, four to a fragment.
struct Sums {
  __device__ float* fragment(int row, int j) { return values[row / 2][j]; }
  __device__ float* pair(int row, int j) { return fragment(row, j) + row % 2 * 2; }

  float values[tile::thread_rows / 2][tile::fragment_columns][4];
};

// Up to `count` items that are `step` apart, then zeros, as the bytes of a `Vector`.
template <class Vector, class Item>
__device__ Vector gather(const Item* source, int64_t step, int count) {
  constexpr int width = sizeof(Vector) / sizeof(Item);
  if (count == 0) return {};
  if (step == 1 && count >= width && reinterpret_cast<uintptr_t>(source) % sizeof(Vector) == 0) {
    return __ldg(reinterpret_cast<const Vector*>(source));
  }
  Item items[width];
#pragma unroll
  for (int e = 0; e < width; ++e, source += step) items[e] = e < count ? __ldg(source) : Item{0};
  Vector vector;
  memcpy(&vector, items, sizeof vector);
  return vector;
}

// Four floats from the first half of a chunk, or if `rounds` from its floats rounded to `Half`.
template <class Half>
__device__ Chunk widened(Chunk chunk, bool rounds) {
  if (rounds) {
    chunk.x = cuda::pack_pair<Half>(__uint_as_float(chunk.x), __uint_as_float(chunk.y));
    chunk.y = cuda::pack_pair<Half>(__uint_as_float(chunk.z), __uint_as_float(chunk.w));
  }
  const float2 low = cuda::unpack_pair<Half>(chunk.x);
  const float2 high = cuda::unpack_pair<Half>(chunk.y);
  return {__float_as_uint(low.x), __float_as_uint(low.y), __float_as_uint(high.x),
          __float_as_uint(high.y)};
}

// Carries one operand's stages from global to shared memory, with zeros beyond its edges. Stages of
// floats take any dtype, which is converted only when it is stored, so that no load is waited for.
template <class Element>
class Loader {
 public:
  static constexpr bool holds_floats = std::is_same_v<Element, float>;
  static constexpr int width = tile::chunk_bytes / sizeof(Element);
  static constexpr int stage_depth = tile::line_chunks * width;

  // `matrix` is [lines, depth].
  __device__ Loader(const Product& product, const Matrix& matrix, int64_t first_line, int64_t lines)
      : matrix_(matrix.shifted(matrix.offset(first_line, 0))),
        digits_(product.rounds(matrix) ? product.common_dtype() : matrix.dtype),
        lines_(static_cast<int>(min(lines - first_line, int64_t{tile::lines}))),
        along_depth_(!matrix.has_dense_columns()) {}

  __device__ void fetch(int64_t first_depth, int64_t total_depth) {
    const int depth = static_cast<int>(min(total_depth - first_depth, int64_t{stage_depth}));
    const int64_t step = along_depth_ ? matrix_.column_stride : matrix_.row_stride;
#pragma unroll
    for (int i = 0; i < tile::thread_chunks; ++i) {
      const tile::Position at = start(i);
      const bool is_inside = at.line < lines_ && at.depth < depth;
      const int count = !is_inside ? 0 : along_depth_ ? depth - at.depth : lines_ - at.line;
      const int64_t offset = matrix_.offset(at.line, first_depth + at.depth);
      const auto* halves = reinterpret_cast<const uint16_t*>(matrix_.data) + offset;
      if constexpr (!holds_floats) {
        chunks_[i] = gather<Chunk>(halves, step, count);
      } else if (matrix_.dtype == DType::float32) {
        chunks_[i] =
            gather<Chunk>(reinterpret_cast<const float*>(matrix_.data) + offset, step, count);
      } else {
        const auto half = gather<uint2>(halves, step, count);
        chunks_[i] = {half.x, half.y, 0, 0};
      }
    }
  }

  __device__ void store(Stage& stage) const {
    using Item = std::conditional_t<holds_floats, uint32_t, uint16_t>;
#pragma unroll
    for (int i = 0; i < tile::thread_chunks; ++i) {
      const tile::Position at = start(i);
      const Chunk chunk = converted(chunks_[i]);
      if (along_depth_) {
        stage[at.line][at.depth / width] = chunk;
        continue;
      }
      Item items[width];
      memcpy(items, &chunk, sizeof items);
#pragma unroll
      for (int e = 0; e < width; ++e)
        reinterpret_cast<Item*>(stage[at.line + e])[at.depth] = items[e];
    }
  }

 private:
  __device__ tile::Position start(int i) const {
    return tile::chunk_start(i * tile::threads + static_cast<int>(threadIdx.x), width,
                             along_depth_);
  }

  __device__ Chunk converted(Chunk chunk) const {
    if (!holds_floats || digits_ == DType::float32) return chunk;
    const bool rounds = matrix_.dtype == DType::float32;
    return digits_ == DType::float16 ? widened<Float16>(chunk, rounds)
                                     : widened<BFloat16>(chunk, rounds);
  }

  Matrix matrix_;
  DType digits_;  // the dtype whose values the operand is to have
  int lines_;
  bool along_depth_;
  Chunk chunks_[tile::thread_chunks];
};

template <class Element>
__device__ void multiply_on_tensor_cores(Sums& sums, const Stage& a, const Stage& b,
                                         tile::Thread thread) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int chunk = thread.fed_chunk(half);
#pragma unroll
    for (int i = 0; i < tile::thread_rows; i += 2) {
      const Chunk upper = a[thread.row(i)][chunk];
      const Chunk lower = a[thread.row(i + 1)][chunk];
      const uint32_t left[] = {upper.x, lower.x, upper.y, lower.y,
                               upper.z, lower.z, upper.w, lower.w};
#pragma unroll
      for (int j = 0; j < tile::fragment_columns; ++j) {
        const Chunk column = b[thread.fed_column(j)][chunk];
        const uint32_t right[] = {column.x, column.y, column.z, column.w};
        cuda::multiply_add<Element>(sums.fragment(i, j), left, right);
        cuda::multiply_add<Element>(sums.fragment(i, j), left + 4, right + 2);
      }
    }
  }
}

__device__ void add_dot(float& sum, Chunk a, Chunk b) {
  sum += __uint_as_float(a.x) * __uint_as_float(b.x);
  sum += __uint_as_float(a.y) * __uint_as_float(b.y);
  sum += __uint_as_float(a.z) * __uint_as_float(b.z);
  sum += __uint_as_float(a.w) * __uint_as_float(b.w);
}

__device__ void multiply_floats(Sums& sums, const Stage& a, const Stage& b, tile::Thread thread) {
#pragma unroll 2
  for (int chunk = 0; chunk < tile::line_chunks; ++chunk) {
#pragma unroll
    for (int j = 0; j < tile::fragment_columns; ++j) {
#pragma unroll
      for (int i = 0; i < tile::thread_rows; ++i) {
        add_dot(sums.pair(i, j)[0], a[thread.row(i)][chunk], b[thread.column(j)][chunk]);
        add_dot(sums.pair(i, j)[1], a[thread.row(i)][chunk], b[thread.column(j) + 1][chunk]);
      }
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(tile::threads, least_blocks<Element>)
    tiled(const __grid_constant__ Problem problem, const __grid_constant__ TileGrid grid) {
  using Operand = Loader<Element>;
  __shared__ Shared shared;
  auto& stages = shared.stages;
  const tile::Thread thread{static_cast<int>(threadIdx.x)};

  for (int64_t index = blockIdx.x; index < grid.tiles; index += gridDim.x) {
    const TilePlace place = grid.place(index);
    const Product product = problem.product(place.product);
    Operand a(product, product.a, place.first_row, product.rows);
    Operand b(product, product.b.transposed(), place.first_column, product.columns);
    Sums sums{};

    // The first pass only fetches, and the last only multiplies.
    for (int64_t next = 0; next < product.depth + Operand::stage_depth;
         next += Operand::stage_depth) {
      if (next < product.depth) {
        a.fetch(next, product.depth);
        b.fetch(next, product.depth);
      }
      if (next > 0) {
        if constexpr (Operand::holds_floats) {
          multiply_floats(sums, stages.a, stages.b, thread);
        } else {
          multiply_on_tensor_cores<Element>(sums, stages.a, stages.b, thread);
        }
      }
      __syncthreads();  // after this stage's readers, or those of the last tile's sums
      if (next < product.depth) {
        a.store(stages.a);
        b.store(stages.b);
        __syncthreads();
      }
    }

#pragma unroll
    for (int i = 0; i < tile::thread_rows; ++i) {
#pragma unroll
      for (int j = 0; j < tile::fragment_columns; ++j) {
        put_pair(shared.sums, thread.row(i), thread.column(j),
                 {sums.pair(i, j)[0], sums.pair(i, j)[1]});
      }
    }
    __syncthreads();
    write_results<tile::threads>(product, place, shared.sums);
  }
}

void prepare() {
  cuda::load_kernel(tiled<Float16>);
  cuda::load_kernel(tiled<BFloat16>);
  cuda::load_kernel(tiled<float>);
}

DType stage_dtype(const Product& product, const Device& device) {
  // Turing's tensor cores lack bfloat16.
  const bool lacks_it = product.a.dtype == DType::bfloat16 && device.code_version < 80;
  return product.is_mixed() || lacks_it ? DType::float32 : product.a.dtype;
}

void run(const Problem& given, const Launch& launch) {
  const Problem problem = given.first.out.has_dense_columns() ? given.transposed() : given;
  const TileGrid tiles(problem, tile::lines);
  const cuda::Grid grid{.blocks = static_cast<unsigned>(std::min(tiles.tiles, max_blocks)),
                        .threads = tile::threads};
  cuda::with_element(stage_dtype(problem.first, launch.device()), [&]<class Element>() {
    cuda::launch_kernel(tiled<Element>, grid, launch, problem, tiles);
  });
}

}  // namespace

const Kernel<Problem> cuda_tiled{
    .name = "cuda_tiled", .target = Target::cuda, .prepare = prepare, .run = run};

}  // namespace treadle::matmul
