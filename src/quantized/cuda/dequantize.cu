// Writes out GGUF weights of any type, through the decoders that the CPU uses.
#include <algorithm>

#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "quantized/cuda/operands.h"
#include "quantized/kernels.h"

namespace treadle::quantized::dequantize {
namespace {

constexpr int threads = 256;
constexpr int dense_width = 8;  // 16 bytes of a 16-bit type
constexpr int64_t most_threads = int64_t{1} << 30;

// A thread takes the same place of several rows, which keeps enough bytes in flight.
template <int width>
constexpr int thread_rows = width == dense_width ? 4 : 1;

// A decoder's integers for neighbouring weights, which then share its arithmetic on addresses.
template <int width>
struct Run {
  template <class Make>
  __device__ __forceinline__ static Run of(const Make& make) {
    Run run;
#pragma unroll
    for (int i = 0; i < width; ++i) run.values[i] = make(i);
    return run;
  }

  __device__ Run operator>>(int bits) const {
    return of([&](int i) { return values[i] >> bits; });
  }
  __device__ Run operator<<(int bits) const {
    return of([&](int i) { return values[i] << bits; });
  }
  __device__ Run operator&(int mask) const {
    return of([&](int i) { return values[i] & mask; });
  }
  __device__ Run operator-(int zero) const {
    return of([&](int i) { return values[i] - zero; });
  }
  __device__ Run operator|(const Run& other) const {
    return of([&](int i) { return values[i] | other.values[i]; });
  }

  int values[width];
};

template <int width>
struct RunBytes {
  __device__ Run<width> byte(int at) const {
    return Run<width>::of([&](int i) { return gguf::ScalarBytes{block + at}.byte(i); });
  }
  __device__ Run<width> signed_byte(int at) const {
    return Run<width>::of([&](int i) { return gguf::ScalarBytes{block + at}.signed_byte(i); });
  }
  __device__ Run<width> bit(int at, int index) const {
    const int bits = block[at + index / 8] >> index % 8;
    return Run<width>::of([&](int i) { return bits >> i & 1; });
  }

  const uint8_t* block;
};

// Some rows of the weight and of out.
struct Params {
  const uint8_t* blocks;
  int64_t row_bytes;
  Matrix out;
  unsigned rows;
  cuda::Divisor by_row_packs;
  gguf::Type type;
};

template <int width>
__global__ void __launch_bounds__(threads) gguf_kernel(const __grid_constant__ Params params) {
  constexpr int rows = thread_rows<width>;
  cuda::allow_next_kernel();
  unsigned index = blockIdx.x * threads + threadIdx.x;
  const unsigned place = params.by_row_packs.divide(index) * width;
  const unsigned first_row = index * rows;
  cuda::wait_for_previous_kernel();
  if (first_row >= params.rows) return;

  float values[rows][width] = {};
  gguf::with_block(params.type, [&]<class Block>(Block) {
    static_assert(Block::group % width == 0);
    const uint8_t* const blocks = params.blocks + size_t{place / Block::weights} * Block::bytes;
    const int first = place % Block::weights;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const uint8_t* const block =
          blocks + min(first_row + row, params.rows - 1) * params.row_bytes;
      const gguf::Scale scale = Block::scale({block}, first);
      const Run<width> codes = Block::code(RunBytes<width>{block}, first);
#pragma unroll
      for (int i = 0; i < width; ++i) {
        values[row][i] = scale.factor * static_cast<float>(codes.values[i]) - scale.minimum;
      }
    }
  });

  const Matrix& out = params.out;
#pragma unroll
  for (int row = 0; row < rows; ++row) {
    if (first_row + row >= params.rows) break;
    cuda::write_floats<width>(out.dtype, out.data, out.offset(first_row + row, place), values[row]);
  }
}

template <int width>
void launch_slices(const Problem& problem, const Launch& launch) {
  const Weight& weight = problem.weight;
  const int64_t row_packs = weight.depth / width;
  const int64_t slice_rows = most_threads / row_packs;
  for (int64_t first = 0; first < weight.columns; first += slice_rows) {
    const int64_t rows = std::min(slice_rows, weight.columns - first);
    const Params params{.blocks = weight.row(first),
                        .row_bytes = weight.row_bytes,
                        .out = problem.out.shifted(problem.out.offset(first, 0)),
                        .rows = static_cast<unsigned>(rows),
                        .by_row_packs = cuda::Divisor(static_cast<uint32_t>(row_packs)),
                        .type = weight.type};
    const int64_t blocks = ceil_div(ceil_div(rows, thread_rows<width>) * row_packs, threads);
    cuda::launch_kernel(
        gguf_kernel<width>,
        {.blocks = static_cast<unsigned>(blocks), .threads = threads, .starts_early = true}, launch,
        params);
  }
}

const char* refuse(const Problem& problem, const Device& /*device*/) {
  return refuse_gguf(problem.weight);
}

void prepare() {
  cuda::load_kernel(gguf_kernel<dense_width>);
  cuda::load_kernel(gguf_kernel<1>);
}

void run(const Problem& problem, const Launch& launch) {
  if (has_aligned_rows(problem.out, problem.weight.columns)) {
    launch_slices<dense_width>(problem, launch);
  } else {
    launch_slices<1>(problem, launch);
  }
}

}  // namespace

constinit const Kernel<Problem> cuda_gguf{
    .name = "cuda_gguf", .target = Target::cuda, .refuse = refuse, .prepare = prepare, .run = run};

}  // namespace treadle::quantized::dequantize
