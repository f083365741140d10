// RMS normalisation on the GPU. A team of threads takes each row: either into its registers, or in
// passes of which all but the first read from the cache.
#include "cuda/convert.cuh"
#include "cuda/instructions.cuh"
#include "cuda/launch.cuh"
#include "norm/cuda/team_sums.cuh"
#include "norm/kernels.h"

namespace treadle::norm {
namespace {

constexpr int packs_per_thread = 4;
constexpr int dense_width = 8;  // elements of any dtype that fill whole 16-byte accesses
constexpr int line_bytes = 128;

struct Params {
  std::byte* out;
  const std::byte* x;
  std::byte* residual;  // or null
  Weight weight;
  Scaling scaling;
  int64_t columns;
  Team team;
  DType dtype;
  DType residual_dtype;
  Offsets<operand_count> column_stride;
  cuda::Walk<operand_count> rows;
};

// ---- A row's factor ----------------------------------------------------------------------------

// `own_squares(shrink)` sums (value * shrink)^2 over this thread's part of its row. Every thread of
// the block must call this, also those that have no row.
template <class Squares>
__device__ __forceinline__ float row_factor(const Params& params, const Squares& own_squares) {
  __shared__ WarpSums<1> of_warps[2];
  const float squares = team_sums<1>({own_squares(1.0F)}, params.team, of_warps[0])[0];
  const bool overflows = params.scaling.overflows(squares);

  // The warps of one team agree on this. Teams that share a warp need the vote to stay together.
  if (__builtin_expect(__any_sync(cuda::all_lanes, overflows) == 0, true)) {
    return params.scaling.factor(squares, 1);
  }
  const float shrink = overflows ? Scaling::shrunk : 1;
  const float shrunk_squares = team_sums<1>({own_squares(shrink)}, params.team, of_warps[1])[0];
  return params.scaling.factor(shrunk_squares, shrink);
}

template <int width, class Values>
__device__ __forceinline__ float sum_of_squares(const Values& values, float shrink) {
  float sum = 0;
#pragma unroll
  for (int at = 0; at < width; ++at) sum = fmaf(values[at] * shrink, values[at] * shrink, sum);
  return sum;
}

// ---- Rows that fit in registers ----------------------------------------------------------------

template <class Element, class WeightElement, bool has_residual>
__global__ void __launch_bounds__(Team::most_threads)
    resident_kernel(const __grid_constant__ Params params) {
  constexpr int width = cuda::widest_pack<Element>;
  using Pack = cuda::Pack<Element, width>;
  using WeightPack = cuda::Pack<WeightElement, width>;

  cuda::allow_next_kernel();
  const Team& team = params.team;
  const uint32_t row = team.row(blockIdx.x, threadIdx.x);
  const auto start = params.rows.locate<1>(row, 0)[0];
  const uint32_t columns = row < params.rows.packs() ? static_cast<uint32_t>(params.columns) : 0;
  const auto column = [&](int pack) {
    return (team.member(threadIdx.x) + pack * team.size()) * width;
  };

  // The kernel before may yet write the weights, so they can only be brought as far as the L2.
  if (blockIdx.x == 0) {
    static_assert(packs_per_thread * sizeof(WeightPack) <= line_bytes);
    const int64_t byte = threadIdx.x * line_bytes;
    if (byte < params.columns * int{sizeof(WeightElement)}) {
      cuda::prefetch_line(params.weight.data + byte);
    }
  }
  cuda::wait_for_previous_kernel();

  Pack values[packs_per_thread]{};
  [[maybe_unused]] Pack residuals[packs_per_thread]{};
  WeightPack weights[packs_per_thread]{};
#pragma unroll
  for (int pack = 0; pack < packs_per_thread; ++pack) {
    if (column(pack) >= columns) continue;
    values[pack] = Pack::load(params.x, start[x_operand] + column(pack));
    if constexpr (has_residual) {
      residuals[pack] = Pack::load(params.residual, start[residual_operand] + column(pack));
    }
    weights[pack] = WeightPack::load(params.weight.data, column(pack));
  }

  if constexpr (has_residual) {
#pragma unroll
    for (int pack = 0; pack < packs_per_thread; ++pack) {
      float sums[width];
#pragma unroll
      for (int at = 0; at < width; ++at) sums[at] = residuals[pack][at] + values[pack][at];
      Pack::store(reinterpret_cast<std::byte*>(values), pack * width, sums);  // rounded, as stored
      if (column(pack) < columns) {
        Pack::store(params.residual, start[residual_operand] + column(pack), sums);
      }
    }
  }

  const float factor = row_factor(params, [&](float shrink) {
    float sum = 0;
#pragma unroll
    for (const Pack& pack : values) sum += sum_of_squares<width>(pack, shrink);
    return sum;
  });

#pragma unroll
  for (int pack = 0; pack < packs_per_thread; ++pack) {
    if (column(pack) >= columns) continue;
    float results[width];
#pragma unroll
    for (int at = 0; at < width; ++at) {
      results[at] = values[pack][at] * factor * (weights[pack][at] + params.weight.offset);
    }
    Pack::store(params.out, start[out_operand] + column(pack), results);
  }
}

// ---- Rows of any length and dtypes -------------------------------------------------------------

// Each pass gives a thread the same columns, so it reads back only what it wrote itself.
template <int width>
__global__ void __launch_bounds__(Team::most_threads)
    passes_kernel(const __grid_constant__ Params params) {
  cuda::allow_next_kernel();
  const Team& team = params.team;
  const uint32_t row = team.row(blockIdx.x, threadIdx.x);
  const auto start = params.rows.locate<1>(row, 0)[0];
  const int64_t columns = row < params.rows.packs() ? params.columns : 0;
  const auto for_each_pack = [&](const auto& body) {
#pragma unroll 1
    for (int64_t at = team.member(threadIdx.x) * width; at < columns; at += team.size() * width) {
      body(at);
    }
  };
  const auto offset = [&](Operand operand, int64_t column) {
    return start[operand] + column * (width > 1 ? 1 : params.column_stride[operand]);
  };
  const std::byte* normalised = params.residual != nullptr ? params.residual : params.x;
  const auto read_values = [&](int64_t column, float* values) {
    cuda::read_floats<width>(params.residual_dtype, normalised, offset(residual_operand, column),
                             values);
  };
  cuda::wait_for_previous_kernel();

  if (params.residual != nullptr) {
    for_each_pack([&](int64_t column) {
      float x[width];
      float sums[width];
      cuda::read_floats<width>(params.dtype, params.x, offset(x_operand, column), x);
      read_values(column, sums);
#pragma unroll
      for (int at = 0; at < width; ++at) sums[at] += x[at];
      cuda::write_floats<width>(params.residual_dtype, params.residual,
                                offset(residual_operand, column), sums);
    });
  }

  const float factor = row_factor(params, [&](float shrink) {
    double sum = 0;  // since a thread's part of a row has no bound
    for_each_pack([&](int64_t column) {
      float values[width];
      read_values(column, values);
      sum += sum_of_squares<width>(values, shrink);
    });
    return static_cast<float>(sum);
  });

  for_each_pack([&](int64_t column) {
    const Weight& weight = params.weight;
    float values[width];
    float weights[width];
    read_values(column, values);
    cuda::read_floats<width>(weight.dtype, weight.data, column * weight.stride, weights);
#pragma unroll
    for (int at = 0; at < width; ++at) {
      values[at] = values[at] * factor * (weights[at] + weight.offset);
    }
    cuda::write_floats<width>(params.dtype, params.out, offset(out_operand, column), values);
  });
}

// ---- Launching ---------------------------------------------------------------------------------

using KernelFunction = void (*)(Params);

void launch_rows(KernelFunction kernel, int width, const Problem& problem, const Launch& launch) {
  const Team team(ceil_div(problem.loops.columns(), width * packs_per_thread));
  const cuda::Slice<operand_count> whole{row_starts(problem.loops)};
  cuda::for_each_slice(whole, [&](const cuda::Slice<operand_count>& slice) {
    const int64_t skipped = slice.origin[residual_operand] * size_of(problem.residual_dtype);
    const Params params{.out = problem.out + slice.origin[out_operand] * size_of(problem.dtype),
                        .x = problem.x + slice.origin[x_operand] * size_of(problem.dtype),
                        .residual = problem.has_residual ? problem.residual + skipped : nullptr,
                        .weight = problem.weight,
                        .scaling = problem.scaling,
                        .columns = problem.loops.columns(),
                        .team = team,
                        .dtype = problem.dtype,
                        .residual_dtype = problem.residual_dtype,
                        .column_stride = problem.loops.loop[0].stride,
                        .rows = {slice.loops, 1}};
    const cuda::Grid grid{.blocks = team.blocks(params.rows.packs()),
                          .threads = team.block_threads(),
                          .starts_early = true};
    cuda::launch_kernel(kernel, grid, launch, params);
  });
}

const char* refuse_dense(const Problem& problem, const Device& /*device*/) {
  const auto& loops = problem.loops;
  if (!problem.has_dense_rows() || problem.weight.stride != 1) return "needs dense rows";
  if (loops.columns() % dense_width != 0) return "needs rows of a multiple of 8 elements";
  const bool aligned =
      cuda::has_aligned_rows(loops, out_operand, problem.out, problem.dtype) &&
      cuda::has_aligned_rows(loops, x_operand, problem.x, problem.dtype) &&
      cuda::has_aligned_rows(loops, residual_operand, problem.residual, problem.residual_dtype) &&
      cuda::is_aligned(problem.weight.data);
  return aligned ? nullptr : "needs rows that are aligned to 16 bytes";
}

const char* refuse_resident(const Problem& problem, const Device& device) {
  constexpr int64_t most_bytes = Team::most_threads * packs_per_thread * cuda::widest_access;
  static_assert(most_bytes == 32 << 10);
  if (problem.loops.columns() * size_of(problem.dtype) > most_bytes) {
    return "needs rows of at most 32 KiB";
  }
  if (problem.residual_dtype != problem.dtype) return "needs a residual of x's dtype";
  if (problem.weight.dtype != problem.dtype && problem.weight.dtype != DType::float32) {
    return "needs a weight of x's dtype or float32";
  }
  return refuse_dense(problem, device);
}

KernelFunction resident_kernel_for(DType dtype, DType weight, bool has_residual) {
  return cuda::with_element(dtype, [&]<class Element>() -> KernelFunction {
    if (weight == dtype) {
      return has_residual ? resident_kernel<Element, Element, true>
                          : resident_kernel<Element, Element, false>;
    }
    return has_residual ? resident_kernel<Element, float, true>
                        : resident_kernel<Element, float, false>;
  });
}

void prepare_resident() {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    for (const DType weight : {dtype, DType::float32}) {
      cuda::load_kernel(resident_kernel_for(dtype, weight, false));
      cuda::load_kernel(resident_kernel_for(dtype, weight, true));
    }
  }
}

void run_resident(const Problem& problem, const Launch& launch) {
  launch_rows(resident_kernel_for(problem.dtype, problem.weight.dtype, problem.has_residual),
              cuda::widest_access / size_of(problem.dtype), problem, launch);
}

template <int width>
void prepare_passes() {
  cuda::load_kernel(passes_kernel<width>);
}

template <int width>
void run_passes(const Problem& problem, const Launch& launch) {
  launch_rows(passes_kernel<width>, width, problem, launch);
}

}  // namespace

const Kernel<Problem> cuda_resident{.name = "cuda_resident",
                                    .target = Target::cuda,
                                    .refuse = refuse_resident,
                                    .prepare = prepare_resident,
                                    .run = run_resident};

const Kernel<Problem> cuda_dense{.name = "cuda_dense",
                                 .target = Target::cuda,
                                 .refuse = refuse_dense,
                                 .prepare = prepare_passes<dense_width>,
                                 .run = run_passes<dense_width>};

const Kernel<Problem> cuda_strided{.name = "cuda_strided",
                                   .target = Target::cuda,
                                   .prepare = prepare_passes<1>,
                                   .run = run_passes<1>};

}  // namespace treadle::norm
