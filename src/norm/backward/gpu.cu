// RMS normalisation's gradients on the GPU. Each team of a `Crew` takes its rows in turn, and sums
// their terms of d_weight. A second kernel adds the teams' sums in order.
#include <array>

#include "cuda/convert.cuh"
#include "cuda/instructions.cuh"
#include "cuda/launch.cuh"
#include "norm/backward/crew.h"
#include "norm/backward/kernels.h"
#include "norm/cuda/team_sums.cuh"

namespace treadle::norm::backward {
namespace {

constexpr int dense_width = 8;  // elements of any dtype that fill whole 16-byte accesses
constexpr int packs_per_thread = Crew::columns_per_thread / dense_width;

struct Params {
  Problem problem;  // from the slice's first row on
  float* sums;      // [teams][columns], or null if d_weight is not wanted
  bool opens_sums;  // or else adds to those of the slice before
  Team team;
  cuda::Walk<operand_count> rows;
};

// ---- One row -----------------------------------------------------------------------------------

using Sums = std::array<float, 2>;  // of x^2, and of d_normal * x

template <int width, class X, class Out>
__device__ __forceinline__ void add_pack(Sums& sums, const X& x, const Out& d_out,
                                         const float* weights, float shrink) {
#pragma unroll
  for (int at = 0; at < width; ++at) {
    const float value = x[at] * shrink;
    sums[0] = fmaf(value, value, sums[0]);
    sums[1] = fmaf(value, d_out[at] * weights[at], sums[1]);
  }
}

// `own_sums(shrink)` covers this thread's part of its row. Every thread of the block must call this
// in every turn. Turns alternate between two buffers, so that one barrier a turn is enough.
template <class OwnSums>
__device__ __forceinline__ RowTerms row_terms(const Params& params, uint32_t turn,
                                              const OwnSums& own_sums) {
  __shared__ WarpSums<2> of_warps[2][2];
  const Scaling& scaling = params.problem.scaling;
  Sums sums = team_sums(own_sums(1.0F), params.team, of_warps[turn % 2][0]);
  const bool overflows = scaling.overflows(sums[0]);

  // The warps of one team agree on this. Teams that share a warp need the vote to stay together.
  if (__builtin_expect(__any_sync(cuda::all_lanes, overflows) == 0, true)) {
    return RowTerms::of(scaling, sums[0], sums[1], 1);
  }
  const float shrink = overflows ? Scaling::shrunk : 1;
  sums = team_sums(own_sums(shrink), params.team, of_warps[turn % 2][1]);
  return RowTerms::of(scaling, sums[0], sums[1], shrink);
}

// `dx` comes in as d_residual.
template <int width, class X, class Out>
__device__ __forceinline__ void differentiate_pack(const RowTerms& terms, const X& x,
                                                   const Out& d_out, const float* weights,
                                                   float* dx, float* d_weights) {
#pragma unroll
  for (int at = 0; at < width; ++at) {
    const float normal = x[at] * terms.factor;
    dx[at] = fmaf(fmaf(normal, -terms.along, d_out[at] * weights[at]), terms.factor, dx[at]);
    d_weights[at] = fmaf(d_out[at], normal, d_weights[at]);
  }
}

template <int width>
__device__ __forceinline__ void read_weights(const Weight& weight, int64_t column, float* weights) {
  cuda::read_floats<width>(weight.dtype, weight.data, column * weight.stride, weights);
#pragma unroll
  for (int at = 0; at < width; ++at) weights[at] += weight.offset;
}

// A team's sums for `width` columns.
template <int width>
struct OwnColumns {
  using Pack = cuda::Pack<float, width>;

  std::byte* sums;

  __device__ __forceinline__ explicit OwnColumns(const Params& params)
      : sums(reinterpret_cast<std::byte*>(params.sums + params.team.row(blockIdx.x, threadIdx.x) *
                                                            params.problem.loops.columns())) {}
  __device__ __forceinline__ void read(int64_t column, float* floats) const {
    cuda::unpack(Pack::load(sums, column), floats);
  }
  __device__ __forceinline__ void write(int64_t column, const float* floats) const {
    Pack::store(sums, column, floats);
  }
};

// ---- Rows that fit in registers ----------------------------------------------------------------

template <class Element, class OutElement>
__global__ void __launch_bounds__(Team::most_threads)
    resident_kernel(const __grid_constant__ Params params) {
  constexpr int width = dense_width;
  using Pack = cuda::Pack<Element, width>;
  using OutPack = cuda::Pack<OutElement, width>;

  cuda::allow_next_kernel();
  const Problem& problem = params.problem;
  const Team& team = params.team;
  const uint32_t rows = params.rows.packs();
  const uint32_t teams = team.row(gridDim.x, 0);
  const auto column = [&](int pack) {
    return (team.member(threadIdx.x) + pack * team.size()) * width;
  };
  const auto for_each_pack = [&](bool has_row, const auto& body) {
#pragma unroll
    for (int pack = 0; pack < packs_per_thread; ++pack) {
      if (has_row & (column(pack) < static_cast<uint32_t>(problem.loops.columns()))) body(pack);
    }
  };

  // Asks for a row a turn ahead, so that memory is busy while the team sums.
  const auto approach = [&](uint32_t row) {
    const Offsets<operand_count> start = params.rows.locate<1>(row, 0)[0];
    for_each_pack(row < rows, [&](int pack) {
      const auto prefetch = [&](const std::byte* data, Operand operand, int64_t bytes) {
        cuda::prefetch_line(data + (start[operand] + column(pack)) * bytes);
      };
      prefetch(problem.x, x_operand, sizeof(Element));
      prefetch(problem.d_out, d_out_operand, sizeof(OutElement));
      if (problem.has_d_residual) prefetch(problem.d_residual, d_residual_operand, sizeof(Element));
    });
    return start;
  };

  cuda::wait_for_previous_kernel();
  uint32_t row = team.row(blockIdx.x, threadIdx.x);
  Offsets<operand_count> next = approach(row);
  float weights[packs_per_thread][width]{};
  float d_weights[packs_per_thread][width]{};
  for_each_pack(true, [&](int pack) {
    read_weights<width>(problem.weight, column(pack), weights[pack]);
    if (params.sums != nullptr && !params.opens_sums) {
      OwnColumns<width>(params).read(column(pack), d_weights[pack]);
    }
  });

  for (uint32_t turn = 0; team.row(blockIdx.x, 0) + turn * teams < rows; ++turn, row += teams) {
    const Offsets<operand_count> start = next;
    next = approach(row + teams);
    Pack x[packs_per_thread]{};
    OutPack d_out[packs_per_thread]{};
    Pack d_residual[packs_per_thread]{};
    for_each_pack(row < rows, [&](int pack) {
      x[pack] = Pack::load(problem.x, start[x_operand] + column(pack));
      d_out[pack] = OutPack::load(problem.d_out, start[d_out_operand] + column(pack));
      if (problem.has_d_residual) {
        d_residual[pack] = Pack::load(problem.d_residual, start[d_residual_operand] + column(pack));
      }
    });

    const RowTerms terms = row_terms(params, turn, [&](float shrink) {
      Sums sums{};
#pragma unroll
      for (int pack = 0; pack < packs_per_thread; ++pack) {
        add_pack<width>(sums, x[pack], d_out[pack], weights[pack], shrink);
      }
      return sums;
    });
    for_each_pack(row < rows, [&](int pack) {
      float dx[width];
      cuda::unpack(d_residual[pack], dx);
      differentiate_pack<width>(terms, x[pack], d_out[pack], weights[pack], dx, d_weights[pack]);
      Pack::store(problem.dx, start[dx_operand] + column(pack), dx);
    });
  }

  for_each_pack(params.sums != nullptr,
                [&](int pack) { OwnColumns<width>(params).write(column(pack), d_weights[pack]); });
}

// ---- Rows of any length and strides ------------------------------------------------------------

// The team's sums stay in the workspace. A thread reads back only what it wrote itself.
template <int width>
__global__ void __launch_bounds__(Team::most_threads, 1)
    passes_kernel(const __grid_constant__ Params params) {
  cuda::allow_next_kernel();
  const Problem& problem = params.problem;
  const Team& team = params.team;
  const uint32_t rows = params.rows.packs();
  const uint32_t teams = team.row(gridDim.x, 0);
  const bool has_sums = params.sums != nullptr;
  const auto for_each_pack = [&](bool has_row, const auto& body) {
    const int64_t columns = has_row ? problem.loops.columns() : 0;
#pragma unroll 1
    for (int64_t at = team.member(threadIdx.x) * width; at < columns; at += team.size() * width) {
      body(at);
    }
  };

  cuda::wait_for_previous_kernel();
  for_each_pack(has_sums && params.opens_sums, [&](int64_t column) {
    const float zeros[width]{};
    OwnColumns<width>(params).write(column, zeros);
  });

  uint32_t row = team.row(blockIdx.x, threadIdx.x);
  for (uint32_t turn = 0; team.row(blockIdx.x, 0) + turn * teams < rows; ++turn, row += teams) {
    const Offsets<operand_count> start = params.rows.locate<1>(row, 0)[0];
    const auto offset = [&](Operand operand, int64_t column) {
      return start[operand] + column * (width > 1 ? 1 : problem.loops.column_stride(operand));
    };
    float x[width];
    float d_out[width];
    float weights[width];
    const auto read_inputs = [&](int64_t column) {
      cuda::read_floats<width>(problem.dtype, problem.x, offset(x_operand, column), x);
      cuda::read_floats<width>(problem.d_out_dtype, problem.d_out, offset(d_out_operand, column),
                               d_out);
      read_weights<width>(problem.weight, column, weights);
    };

    // Conversions wait for their loads, so the first pass alone would have few in flight.
    if constexpr (width > 1) {
      for_each_pack(row < rows, [&](int64_t column) {
        const auto prefetch = [&](const std::byte* data, Operand operand, DType dtype) {
          cuda::prefetch_line(data + offset(operand, column) * size_of(dtype));
        };
        prefetch(problem.x, x_operand, problem.dtype);
        prefetch(problem.d_out, d_out_operand, problem.d_out_dtype);
        if (problem.has_d_residual) prefetch(problem.d_residual, d_residual_operand, problem.dtype);
      });
    }

    const RowTerms terms = row_terms(params, turn, [&](float shrink) {
      double squares = 0;  // since a thread's part of a row has no bound
      double products = 0;
      for_each_pack(row < rows, [&](int64_t column) {
        Sums sums{};
        read_inputs(column);
        add_pack<width>(sums, x, d_out, weights, shrink);
        squares += sums[0];
        products += sums[1];
      });
      return Sums{static_cast<float>(squares), static_cast<float>(products)};
    });

    for_each_pack(row < rows, [&](int64_t column) {
      float dx[width]{};
      float d_weights[width]{};
      if (has_sums) OwnColumns<width>(params).read(column, d_weights);
      read_inputs(column);
      if (problem.has_d_residual) {
        cuda::read_floats<width>(problem.dtype, problem.d_residual,
                                 offset(d_residual_operand, column), dx);
      }
      differentiate_pack<width>(terms, x, d_out, weights, dx, d_weights);
      cuda::write_floats<width>(problem.dtype, problem.dx, offset(dx_operand, column), dx);
      if (has_sums) OwnColumns<width>(params).write(column, d_weights);
    });
  }
}

// ---- Adding the teams' sums --------------------------------------------------------------------

constexpr int adding_warps = 32;

// Sums `terms`, which is [count][columns], over its first axis. A lane takes a column.
__global__ void __launch_bounds__(adding_warps* cuda::warp_size)
    add_kernel(const float* terms, uint32_t count, int64_t columns, float* totals, int64_t stride) {
  __shared__ float of_warps[adding_warps][cuda::warp_size];
  cuda::allow_next_kernel();
  const uint32_t warp = threadIdx.x / cuda::warp_size;
  const uint32_t lane = threadIdx.x % cuda::warp_size;
  const int64_t column = int64_t{blockIdx.x} * cuda::warp_size + lane;
  cuda::wait_for_previous_kernel();

  constexpr int in_flight = 8;
  float sum = 0;
  for (uint32_t first = warp; first < count; first += in_flight * adding_warps) {
    float loaded[in_flight]{};
#pragma unroll
    for (int at = 0; at < in_flight; ++at) {
      const uint32_t term = first + at * adding_warps;
      if ((term < count) & (column < columns)) loaded[at] = terms[term * columns + column];
    }
#pragma unroll
    for (const float term : loaded) sum += term;
  }
  of_warps[warp][lane] = sum;
  __syncthreads();

  if (warp != 0 || column >= columns) return;
#pragma unroll
  for (int other = 1; other < adding_warps; ++other) sum += of_warps[other][lane];
  totals[column * stride] = sum;
}

void add_terms(const float* terms, uint32_t count, int64_t columns, float* totals, int64_t stride,
               const Launch& launch) {
  const cuda::Grid grid{.blocks = static_cast<unsigned>(ceil_div(columns, cuda::warp_size)),
                        .threads = adding_warps * cuda::warp_size,
                        .starts_early = true};
  cuda::launch_kernel(add_kernel, grid, launch, terms, count, columns, totals, stride);
}

// ---- Launching ---------------------------------------------------------------------------------

using KernelFunction = void (*)(Params);

void launch_rows(KernelFunction kernel, const Problem& problem, const Launch& launch) {
  const int64_t columns = problem.loops.columns();
  const Team team = Crew::team_for(columns);
  int resident_blocks = 0;
  cuda::check_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                         &resident_blocks, kernel, static_cast<int>(team.block_threads()), 0),
                     "count a kernel's resident blocks");
  const cuda::Grid grid{.blocks = Crew::blocks(team, problem.loops.rows(),
                                               launch.device().multiprocessors, resident_blocks),
                        .threads = team.block_threads(),
                        .starts_early = true};

  auto* const block_sums = static_cast<float*>(launch.workspace);
  Params params{.problem = problem,
                .sums = problem.has_d_weight ? block_sums + Crew::block_sums : nullptr,
                .opens_sums = true,
                .team = team};
  const cuda::Slice<operand_count> whole{row_starts(problem.loops)};
  cuda::for_each_slice(whole, [&](const cuda::Slice<operand_count>& slice) {
    const auto skipped = [&](Operand operand, DType dtype) {
      return slice.origin[operand] * size_of(dtype);
    };
    params.problem.dx = problem.dx + skipped(dx_operand, problem.dtype);
    params.problem.x = problem.x + skipped(x_operand, problem.dtype);
    params.problem.d_out = problem.d_out + skipped(d_out_operand, problem.d_out_dtype);
    params.problem.d_residual = problem.d_residual + skipped(d_residual_operand, problem.dtype);
    params.rows = {slice.loops, 1};
    cuda::launch_kernel(kernel, grid, launch, params);
    params.opens_sums = false;
  });
  if (!problem.has_d_weight) return;

  // Short rows alone would give few blocks a great many terms each.
  const uint32_t places = team.rows_per_block();
  if (places > 1) {
    add_terms(params.sums, grid.blocks, places * columns, block_sums, 1, launch);
    add_terms(block_sums, places, columns, problem.d_weight, problem.d_weight_stride, launch);
  } else {
    add_terms(params.sums, grid.blocks, columns, problem.d_weight, problem.d_weight_stride, launch);
  }
}

size_t workspace(const Problem& problem, const Device& device) {
  if (!problem.has_d_weight) return 0;
  const auto& loops = problem.loops;
  return sizeof(float) *
         Crew::workspace_floats(loops.rows(), loops.columns(), device.multiprocessors);
}

const char* refuse_dense(const Problem& problem, const Device& /*device*/) {
  const auto& loops = problem.loops;
  if (!problem.has_dense_rows() || problem.weight.stride != 1) return "needs dense rows";
  if (loops.columns() % dense_width != 0) return "needs rows of a multiple of 8 elements";
  const bool aligned =
      cuda::has_aligned_rows(loops, dx_operand, problem.dx, problem.dtype) &&
      cuda::has_aligned_rows(loops, x_operand, problem.x, problem.dtype) &&
      cuda::has_aligned_rows(loops, d_out_operand, problem.d_out, problem.d_out_dtype) &&
      cuda::has_aligned_rows(loops, d_residual_operand, problem.d_residual, problem.dtype) &&
      cuda::is_aligned(problem.weight.data);
  return aligned ? nullptr : "needs rows that are aligned to 16 bytes";
}

const char* refuse_resident(const Problem& problem, const Device& device) {
  constexpr int64_t most_columns = Team::most_threads * Crew::columns_per_thread;
  static_assert(most_columns == 8192);
  if (problem.loops.columns() > most_columns) return "needs rows of at most 8,192 elements";
  return refuse_dense(problem, device);
}

KernelFunction resident_kernel_for(DType dtype, DType d_out_dtype) {
  return cuda::with_element(d_out_dtype, [&]<class OutElement>() -> KernelFunction {
    return dtype == d_out_dtype ? resident_kernel<OutElement, OutElement>
                                : resident_kernel<float, OutElement>;
  });
}

void prepare_resident() {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    cuda::load_kernel(resident_kernel_for(dtype, dtype));
    cuda::load_kernel(resident_kernel_for(DType::float32, dtype));
  }
}

void run_resident(const Problem& problem, const Launch& launch) {
  launch_rows(resident_kernel_for(problem.dtype, problem.d_out_dtype), problem, launch);
}

template <int width>
void prepare_passes() {
  cuda::load_kernel(passes_kernel<width>);
  cuda::load_kernel(add_kernel);
}

template <int width>
void run_passes(const Problem& problem, const Launch& launch) {
  launch_rows(passes_kernel<width>, problem, launch);
}

}  // namespace

const Kernel<Problem> cuda_resident{.name = "cuda_resident",
                                    .target = Target::cuda,
                                    .refuse = refuse_resident,
                                    .workspace = workspace,
                                    .prepare = prepare_resident,
                                    .run = run_resident};

const Kernel<Problem> cuda_dense{.name = "cuda_dense",
                                 .target = Target::cuda,
                                 .refuse = refuse_dense,
                                 .workspace = workspace,
                                 .prepare = prepare_passes<dense_width>,
                                 .run = run_passes<dense_width>};

const Kernel<Problem> cuda_strided{.name = "cuda_strided",
                                   .target = Target::cuda,
                                   .workspace = workspace,
                                   .prepare = prepare_passes<1>,
                                   .run = run_passes<1>};

}  // namespace treadle::norm::backward
