// Dense weights from EXL3 ones, for `dequantize` and for products with many rows. Both rotations
// and both multipliers go into the weights, which costs less than a pass over many rows of results.
#include <algorithm>

#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "quantized/cuda/operands.h"
#include "quantized/cuda/pieces.h"
#include "quantized/kernels.h"
#include "quantized/trellis/square.cuh"

namespace treadle::quantized {
namespace trellis {
namespace {

constexpr int threads = run_tiles * cuda::warp_size;

// Some of a weight's columns. A block takes one square of them, and a warp writes 16 rows of `out`.
struct Expansion {
  Expansion(const Weight& whole, int64_t first_column, int64_t columns, const Matrix& target)
      : weight(whole),
        out(target),
        runs(static_cast<unsigned>(whole.padded_depth() / exl3::rotation)) {
    weight.data = reinterpret_cast<const uint8_t*>(whole.tile(0, first_column / exl3::tile_side));
    weight.svh += first_column;
    weight.columns = columns;
  }

  unsigned blocks() const {
    return runs * static_cast<unsigned>(weight.padded_columns() / exl3::rotation);
  }

  // Where the block's square starts in `out`.
  __device__ int64_t row() const { return int64_t{blockIdx.x / runs} * exl3::rotation; }
  __device__ int64_t input() const { return int64_t{blockIdx.x % runs} * exl3::rotation; }

  __device__ __forceinline__ void load(int warp, std::byte* tiles) const {
    load_tiles(weight, input() / exl3::tile_side + warp, row() / exl3::tile_side, tiles);
  }

  Weight weight;
  Matrix out;     // [columns, depth]
  unsigned runs;  // of the depth
};

// For a 16-bit `out` whose rows are whole, aligned chunks.
template <class Element>
__global__ void __launch_bounds__(threads, 3) piece_kernel(const __grid_constant__ Expansion job) {
  __shared__ struct {
    Square<1> square;
    float multipliers[2][exl3::rotation];  // suh, then svh
    longlong2 corner;                      // of the square in `out`: the passes need every register
  } memory;
  auto& square = memory.square;

  cuda::allow_next_kernel();
  const int warp = cuda::uniform(threadIdx.x / cuda::warp_size);
  const unsigned side = threadIdx.x / exl3::rotation;
  const unsigned place = threadIdx.x % exl3::rotation;
  const uint16_t* const suh = job.weight.suh + job.input();
  const uint16_t* const svh = job.weight.svh + job.row();
  if (threadIdx.x == 0) memory.corner = {job.row(), job.input()};
  cuda::wait_for_previous_kernel();
  const uint16_t multiplier = (side == 0 ? suh : svh)[place];
  job.load(warp, square.room_of(warp));
  memory.multipliers[side][place] = from_float16(multiplier) * exl3::rotation_norm;

  square.transform_row(job.weight, warp);
  const float* const own_svh = &memory.multipliers[1][warp * exl3::tile_side];
  const float by_row[] = {own_svh[cuda::fragment_row(0)], own_svh[cuda::fragment_row(1)]};
  square.transform_column(warp, [&](int input, int half, float first, float second) {
    const auto by_input = *reinterpret_cast<const float2*>(&memory.multipliers[0][input]);
    return std::array{cuda::pack_pair<Element>(first * by_input.x * by_row[half],
                                               second * by_input.y * by_row[half])};
  });

  constexpr int row_lanes = exl3::rotation / cuda::chunk_columns;
  constexpr int rows_at_once = cuda::warp_size / row_lanes;
  const int own_row = threadIdx.x % cuda::warp_size / row_lanes;
  const int eight = threadIdx.x % row_lanes;
  const int64_t first_row = memory.corner.x + warp * exl3::tile_side;
  const int64_t input = memory.corner.y + eight * cuda::chunk_columns;
  if (input >= job.weight.depth) return;
  const auto rows = static_cast<int>(min(job.weight.columns - first_row, int64_t{exl3::tile_side}));
  Element* target =
      reinterpret_cast<Element*>(job.out.data) + (first_row + own_row) * job.out.row_stride + input;
#pragma unroll
  for (int first = 0; first < exl3::tile_side; first += rows_at_once) {
    const int row = first | own_row;
    const auto chunk = *reinterpret_cast<const uint4*>(square.results(warp, row, eight, 0));
    if (row < rows) *reinterpret_cast<uint4*>(target) = chunk;
    target += rows_at_once * job.out.row_stride;
  }
}

// For any `out`, with float32's accuracy up to its one rounding.
__global__ void __launch_bounds__(threads, 2) exact_kernel(const __grid_constant__ Expansion job) {
  extern __shared__ __align__(128) std::byte shared[];
  auto& square = *reinterpret_cast<Square<2>*>(shared);

  cuda::allow_next_kernel();
  const int warp = cuda::uniform(threadIdx.x / cuda::warp_size);
  cuda::wait_for_previous_kernel();
  job.load(warp, square.room_of(warp));
  square.transform_row(job.weight, warp);
  square.transform_column(warp, [](int /*input*/, int /*half*/, float first, float second) {
    return std::array{__float_as_uint(first), __float_as_uint(second)};
  });

  const int64_t first_row = job.row() + warp * exl3::tile_side;
  const unsigned lane = threadIdx.x % cuda::warp_size;
  const float own_svh = from_float16(job.weight.svh[first_row + lane % exl3::tile_side]);
#pragma unroll 1
  for (unsigned own = lane; own < exl3::rotation; own += cuda::warp_size) {
    const int64_t input = job.input() + own;
    const float by_input = from_float16(job.weight.suh[input]) / exl3::rotation;
#pragma unroll 4
    for (int row = 0; row < exl3::tile_side; ++row) {
      const float sum = __uint_as_float(square.results(warp, row, own / 8, own % 2)[own % 8 / 2]);
      const float value = sum * by_input * __shfl_sync(cuda::all_lanes, own_svh, row);
      if (first_row + row >= job.weight.columns || input >= job.weight.depth) continue;
      cuda::write_floats<1>(job.out.dtype, job.out.data, job.out.offset(first_row + row, input),
                            &value);
    }
  }
}

// out is Z^T itself, with its padding. Here a warp writes 16 columns of it.
__global__ void __launch_bounds__(threads) rotated_kernel(const __grid_constant__ Expansion job) {
  __shared__ __align__(128) std::byte tiles[run_tiles][run_tiles * exl3::tile_values * 2];

  const int warp = cuda::uniform(threadIdx.x / cuda::warp_size);
  cuda::wait_for_previous_kernel();
  Operands<1> halves[2];
  job.load(warp, tiles[warp]);
  decode_tiles(job.weight, tiles[warp], halves);
  __syncwarp();
  const int lane = threadIdx.x % cuda::warp_size;
  auto* const values = reinterpret_cast<uint4*>(tiles[warp]);  // by tile and state
#pragma unroll
  for (int tile = 0; tile < run_tiles; ++tile) {
    const uint2 left = halves[0][0][tile];
    const uint2 right = halves[1][0][tile];
    values[tile * cuda::warp_size + lane] = {left.x, left.y, right.x, right.y};
  }
  __syncwarp();

#pragma unroll 1
  for (int i = lane; i < run_tiles * exl3::tile_values; i += cuda::warp_size) {
    const int tile = i / exl3::tile_values;
    const int t = i % exl3::tile_values;
    const float value = from_float16(reinterpret_cast<const uint16_t*>(values)[i]);
    const int64_t row = job.row() + tile * exl3::tile_side + exl3::column_of(t);
    const int64_t input = job.input() + warp * exl3::tile_side + exl3::row_of(t);
    cuda::write_floats<1>(job.out.dtype, job.out.data, job.out.offset(row, input), &value);
  }
}

void prepare() {
  cuda::load_kernel(piece_kernel<cuda::Float16>);
  cuda::load_kernel(piece_kernel<cuda::BFloat16>);
  cuda::load_kernel(exact_kernel, sizeof(Square<2>));
  cuda::load_kernel(rotated_kernel);
}

void expand(void (*kernel)(Expansion), const Expansion& job, const Launch& launch) {
  cuda::launch_kernel(kernel,
                      {.blocks = job.blocks(),
                       .threads = threads,
                       .shared_bytes = kernel == exact_kernel ? unsigned{sizeof(Square<2>)} : 0,
                       .starts_early = true},
                      launch, job);
}

// ---- linear and gated_linear

const char* refuse_product(const Problem& problem, const Device& /*device*/) {
  return problem.format() == Format::exl3 ? nullptr : "needs EXL3 weights";
}

size_t workspace(const Problem& problem, const Device& device) {
  return workspace_in_pieces(dense_of(problem), device);
}

void multiply(const Problem& problem, const Launch& launch) {
  static_assert(piece_step % exl3::rotation == 0);
  const DType dtype = problem.x.dtype;
  const auto kernel = dtype == DType::float32   ? exact_kernel
                      : dtype == DType::float16 ? piece_kernel<cuda::Float16>
                                                : piece_kernel<cuda::BFloat16>;
  const auto expand_piece = [&](int index, int64_t first, int64_t columns, const Matrix& target) {
    expand(kernel, {problem.projection(index), first, columns, target.transposed()}, launch);
  };
  multiply_in_pieces(dense_of(problem), expand_piece, launch);
}

// ---- dequantize

const char* refuse_weight(const dequantize::Problem& problem, const Device& /*device*/) {
  return problem.weight.format == Format::exl3 ? nullptr : "needs an EXL3 weight";
}

void write_weight(const dequantize::Problem& problem, const Launch& launch) {
  expand(problem.is_rotated ? rotated_kernel : exact_kernel,
         {problem.weight, 0, problem.weight.columns, problem.out}, launch);
}

}  // namespace
}  // namespace trellis

constinit const Kernel<Problem> cuda_exl3_expanded{.name = "cuda_exl3_expanded",
                                                   .target = Target::cuda,
                                                   .refuse = trellis::refuse_product,
                                                   .workspace = trellis::workspace,
                                                   .prepare = trellis::prepare,
                                                   .run = trellis::multiply};

constinit const Kernel<dequantize::Problem> dequantize::cuda_exl3{.name = "cuda_exl3",
                                                                  .target = Target::cuda,
                                                                  .refuse = trellis::refuse_weight,
                                                                  .prepare = trellis::prepare,
                                                                  .run = trellis::write_weight};

}  // namespace treadle::quantized
