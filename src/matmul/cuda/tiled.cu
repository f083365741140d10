// The GPU kernel for any strides and repeats. Each block sums one tile of out, a stage of the depth
// at a time: while it multiplies one stage from shared memory, the next is on its way to registers.
#include <algorithm>
#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "matmul/cuda/tile.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

using cuda::BFloat16;
using cuda::Float16;

// Blocks stride over any tiles beyond these.
constexpr int64_t max_blocks = 1 << 20;

#if __CUDA_ARCH__ >= 800
constexpr bool has_tensor_cores = true;
#else
constexpr bool has_tensor_cores = false;  // Turing's lack bfloat16 and the m16n8k16 shape
#endif

// Left to choose (0), ptxas spills float32's registers on Ampere to fit a third block.
template <class Element>
#if __CUDA_ARCH__ < 900
constexpr int least_blocks = sizeof(Element) == 4 ? 2 : 0;
#else
constexpr int least_blocks = 0;
#endif

using Chunk = uint4;
using Stage = Chunk[tile::lines][tile::padded_line_chunks];
using Sums = float2[tile::thread_rows][tile::fragment_columns];

// An element's bits, which is all that moving it needs.
template <class Element>
using Bits = std::conditional_t<sizeof(Element) == 2, uint16_t, uint32_t>;

// Carries one operand's stages from global to shared memory, with zeros beyond its edges.
template <class Item>
class Loader {
 public:
  static constexpr int width = tile::chunk_bytes / sizeof(Item);
  static constexpr int stage_depth = tile::line_chunks * width;

  // `matrix` is [lines, depth].
  __device__ Loader(const Matrix& matrix, int64_t first_line, int64_t lines)
      : matrix_(matrix.shifted(matrix.offset(first_line, 0))),
        lines_(static_cast<int>(min(lines - first_line, int64_t{tile::lines}))),
        along_depth_(matrix.row_stride != 1 || matrix.column_stride == 1) {}

  __device__ void fetch(int64_t first_depth, int64_t total_depth) {
    const int depth = static_cast<int>(min(total_depth - first_depth, int64_t{stage_depth}));
    const int64_t step = along_depth_ ? matrix_.column_stride : matrix_.row_stride;
#pragma unroll
    for (int i = 0; i < tile::thread_chunks; ++i) {
      const tile::Position at = start(i);
      const bool is_inside = at.line < lines_ && at.depth < depth;
      const int count = !is_inside ? 0 : along_depth_ ? depth - at.depth : lines_ - at.line;
      const Item* source = reinterpret_cast<const Item*>(matrix_.data) +
                           matrix_.offset(at.line, first_depth + at.depth);
      chunks_[i] = gather(source, step, count);
    }
  }

  __device__ void store(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < tile::thread_chunks; ++i) {
      const tile::Position at = start(i);
      if (along_depth_) {
        stage[at.line][at.depth / width] = chunks_[i];
        continue;
      }
      Item items[width];
      memcpy(items, &chunks_[i], sizeof items);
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

  // Up to `count` items that are `step` apart, then zeros.
  static __device__ Chunk gather(const Item* source, int64_t step, int count) {
    if (count == 0) return {};
    if (step == 1 && count >= width && reinterpret_cast<uintptr_t>(source) % sizeof(Chunk) == 0) {
      return __ldg(reinterpret_cast<const Chunk*>(source));
    }
    Item items[width];
#pragma unroll
    for (int e = 0; e < width; ++e, source += step) items[e] = e < count ? __ldg(source) : Item{0};
    Chunk chunk;
    memcpy(&chunk, items, sizeof chunk);
    return chunk;
  }

  Matrix matrix_;
  int lines_;
  bool along_depth_;
  Chunk chunks_[tile::thread_chunks];
};

// One m16n8k16 product. Each uint2 is four steps of depth, of a row of a or a column of b.
template <class Element>
__device__ void mma(float2& upper_sums, float2& lower_sums, uint2 upper, uint2 lower, uint2 b) {
#define TREADLE_MMA(type)                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                           \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
      : "+f"(upper_sums.x), "+f"(upper_sums.y), "+f"(lower_sums.x), "+f"(lower_sums.y) \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<Element, Float16>) {
    TREADLE_MMA("f16");
  } else {
    TREADLE_MMA("bf16");
  }
#undef TREADLE_MMA
}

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
#pragma unroll
      for (int j = 0; j < tile::fragment_columns; ++j) {
        const Chunk column = b[thread.fed_column(j)][chunk];
        mma<Element>(sums[i][j], sums[i + 1][j], {upper.x, upper.y}, {lower.x, lower.y},
                     {column.x, column.y});
        mma<Element>(sums[i][j], sums[i + 1][j], {upper.z, upper.w}, {lower.z, lower.w},
                     {column.z, column.w});
      }
    }
  }
}

template <class Element>
__device__ void add_dot(float& sum, Chunk a, Chunk b) {
  constexpr int width = sizeof(Chunk) / sizeof(Element);
  Element left[width];
  Element right[width];
  memcpy(static_cast<void*>(left), &a, sizeof a);
  memcpy(static_cast<void*>(right), &b, sizeof b);
#pragma unroll
  for (int e = 0; e < width; ++e) sum += static_cast<float>(left[e]) * static_cast<float>(right[e]);
}

template <class Element>
__device__ void multiply_in_float32(Sums& sums, const Stage& a, const Stage& b,
                                    tile::Thread thread) {
#pragma unroll 2
  for (int chunk = 0; chunk < tile::line_chunks; ++chunk) {
#pragma unroll
    for (int j = 0; j < tile::fragment_columns; ++j) {
#pragma unroll
      for (int i = 0; i < tile::thread_rows; ++i) {
        add_dot<Element>(sums[i][j].x, a[thread.row(i)][chunk], b[thread.column(j)][chunk]);
        add_dot<Element>(sums[i][j].y, a[thread.row(i)][chunk], b[thread.column(j) + 1][chunk]);
      }
    }
  }
}

__device__ float bias_at(const Product& product, int64_t column) {
  if (!product.epilogue.has_bias || column >= product.columns) return 0;
  const Matrix bias = product.epilogue.bias.shifted(product.epilogue.bias.offset(0, column));
  if (bias.dtype == DType::float32) return *reinterpret_cast<const float*>(bias.data);
  if (bias.dtype == DType::float16) return *reinterpret_cast<const Float16*>(bias.data);
  return *reinterpret_cast<const BFloat16*>(bias.data);
}

template <class Out>
__device__ void store_tile(const Product& product, const Sums& sums, int64_t first_row,
                           int64_t first_column, tile::Thread thread) {
  struct alignas(2 * sizeof(Out)) Pair {
    Out first, second;
  };
  const int64_t step = product.out.column_stride;
#pragma unroll
  for (int j = 0; j < tile::fragment_columns; ++j) {
    const int64_t column = first_column + thread.column(j);
    const bool has_second = column + 1 < product.columns;
    const float2 bias{bias_at(product, column), bias_at(product, column + 1)};
#pragma unroll
    for (int i = 0; i < tile::thread_rows; ++i) {
      const int64_t row = first_row + thread.row(i);
      if (row >= product.rows || column >= product.columns) continue;
      Out* out = reinterpret_cast<Out*>(product.out.data) + product.out.offset(row, column);
      const Pair pair{Out(sums[i][j].x + bias.x), Out(sums[i][j].y + bias.y)};
      if (has_second && step == 1 && reinterpret_cast<uintptr_t>(out) % sizeof(Pair) == 0) {
        *reinterpret_cast<Pair*>(out) = pair;
      } else {
        out[0] = pair.first;
        if (has_second) out[step] = pair.second;
      }
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(tile::threads, least_blocks<Element>)
    tiled(const __grid_constant__ Problem problem, int64_t row_tiles, int64_t column_tiles,
          int64_t tiles) {
  using Operand = Loader<Bits<Element>>;
  __shared__ Stage a_stage;
  __shared__ Stage b_stage;
  const tile::Thread thread{static_cast<int>(threadIdx.x)};

  for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    // Neighbouring blocks share their columns of b, usually the larger operand.
    const int64_t first_row = index % row_tiles * tile::lines;
    const int64_t first_column = index / row_tiles % column_tiles * tile::lines;
    const Product product = problem.product(index / row_tiles / column_tiles);

    Operand a(product.a, first_row, product.rows);
    Operand b(product.b.transposed(), first_column, product.columns);
    Sums sums{};

    // The first pass only fetches, and the last only multiplies.
    for (int64_t next = 0; next < product.depth + Operand::stage_depth;
         next += Operand::stage_depth) {
      if (next < product.depth) {
        a.fetch(next, product.depth);
        b.fetch(next, product.depth);
      }
      if (next > 0) {
        if constexpr (has_tensor_cores && sizeof(Element) == 2) {
          multiply_on_tensor_cores<Element>(sums, a_stage, b_stage, thread);
        } else {
          multiply_in_float32<Element>(sums, a_stage, b_stage, thread);
        }
      }
      if (next < product.depth) {
        __syncthreads();
        a.store(a_stage);
        b.store(b_stage);
        __syncthreads();
      }
    }

    if (product.out.dtype == DType::float32) {
      store_tile<float>(product, sums, first_row, first_column, thread);
    } else {
      store_tile<Element>(product, sums, first_row, first_column, thread);
    }
  }
}

void prepare() {
  cuda::load_kernel(tiled<Float16>);
  cuda::load_kernel(tiled<BFloat16>);
  cuda::load_kernel(tiled<float>);
}

void run(const Problem& problem, const Launch& launch) {
  const int64_t row_tiles = ceil_div(problem.first.rows, tile::lines);
  const int64_t column_tiles = ceil_div(problem.first.columns, tile::lines);
  const int64_t tiles = problem.batch.count() * row_tiles * column_tiles;
  const cuda::Grid grid{.blocks = static_cast<unsigned>(std::min(tiles, max_blocks)),
                        .threads = tile::threads};
  cuda::with_element(problem.first.a.dtype, [&]<class Element>() {
    cuda::launch_kernel(tiled<Element>, grid, launch, problem, row_tiles, column_tiles, tiles);
  });
}

}  // namespace

const Kernel<Problem> cuda_tiled{
    .name = "cuda_tiled", .target = Target::cuda, .prepare = prepare, .run = run};

}  // namespace treadle::matmul
