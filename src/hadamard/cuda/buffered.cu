// The Hadamard transform of any call on any GPU. A thread block reads a tile into a buffer of
// floats, passes over it for the butterflies and the base, and writes it. The buffer is shared
// memory, or the workspace where that is too small.
#include <array>

#include "core/butterfly.h"
#include "cuda/convert.cuh"
#include "cuda/instructions.cuh"
#include "hadamard/cuda/codes.cuh"
#include "hadamard/cuda/params.cuh"
#include "hadamard/cuda/plan.h"
#include "hadamard/kernels.h"

namespace treadle::hadamard {
namespace {

using Plan = BufferPlan;

enum class Memory : uint8_t { shared, workspace };

// Dense, aligned rows move in packs of this many elements, and all others one by one.
constexpr int dense_width = 4;

// The stages among `values`, which lie `distance` apart, as far as they stay within a segment.
template <int step = 1, size_t count>
__device__ __forceinline__ void transform(std::array<float, count>& values, int distance,
                                          int segment) {
  if constexpr (step < count) {
    if (step * distance >= segment) return;
    butterflies<step>(values);
    transform<2 * step>(values, distance, segment);
  }
}

// One thread's part in each step. The caller puts barriers between them.
template <int width>
class Worker {
 public:
  using Values = std::array<float, width>;

  __device__ __forceinline__ Worker(const Params& params, const Plan& plan, float* buffer)
      : params_(params), plan_(plan), buffer_(buffer) {}

  // Clears the tile, since passes also touch the floats past its last block, and writes the base as
  // [from, to], padded with zeros.
  __device__ __forceinline__ void prepare_buffer(const Base& base) const {
    for (int at = thread_; at < plan_.floats; at += plan_.threads) buffer_[at] = 0;
    const int pitch = plan_.padded_order();
    with_weights(base, [&](const auto& weight) {
#pragma unroll 4
      for (int at = thread_; at < plan_.order * pitch; at += plan_.threads) {
        const int to = at % pitch;
        const float entry = weight(min(to, plan_.order - 1), at / pitch);
        buffer_[plan_.floats + at] = to < plan_.order ? entry : 0;
      }
    });
  }

  __device__ __forceinline__ BlockView block_in(uint32_t tile) const {
    return {params_, tile, plan_.blocks, thread_ >> plan_.team_bits};
  }

  // Reads the team's block, scales it, and does the stages within each pack.
  template <class Element>
  __device__ __forceinline__ void load(const BlockView& block) const {
    constexpr int batch = sizeof(Element) * width == 8 ? 8 : 4;
    using Pack = cuda::Pack<Element, width>;
    const uint32_t first_column = block.first_column();
#pragma unroll 1
    for (int first = first_place(); first < params_.block; first += batch * step()) {
      Pack packs[batch]{};
#pragma unroll
      for (int pack = 0; pack < batch; ++pack) {
        const int place = first + pack * step();
        if (place < params_.block) {
          packs[pack] = Pack::load(block.part.x, offset_of(block, x_operand, place));
        }
      }
#pragma unroll
      for (int pack = 0; pack < batch; ++pack) {
        const int place = first + pack * step();
        if (place >= params_.block) break;
        Values values;
        cuda::unpack(packs[pack], values.data());
        scale(values, params_.scaling.before, block.part.pre, first_column + place);
        transform(values, 1, plan_.segment());
        write(block_start() + place, values);
      }
    }
  }

  // Does the remaining stages. Each pass ends with a barrier.
  __device__ __forceinline__ void butterfly_passes() const {
    if constexpr (width == 1) pass<1, 4>();
    pass<4, 16>();
    pass<64, 16>();
    last_pass();
  }

  // Applies the base in place, a few columns of all segments at a time, with barriers of its own.
  __device__ __forceinline__ void mix_segments() const {
    const int groups = plan_.padded_order() / Plan::row_group;
    const int across_bits = 31 - __clz(plan_.threads / groups);
    const int first_row = (thread_ >> across_bits) * Plan::row_group;
    const int columns = plan_.blocks << plan_.segment_bits;
#pragma unroll 1
    for (int first = 0; first < columns; first += width << across_bits) {
      const int column = first + (thread_ & ((1 << across_bits) - 1)) * width;
      const int top =
          (column >> plan_.segment_bits) * params_.block + (column & (plan_.segment() - 1));
      const int rows = column < columns ? plan_.order - first_row : 0;
      std::array<Values, Plan::row_group> sums{};
      if (rows > 0) add_products(sums, first_row, top);
      __syncthreads();
#pragma unroll
      for (int row = 0; row < Plan::row_group; ++row) {
        if (row < rows) write(top + ((first_row + row) << plan_.segment_bits), sums[row]);
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void store(const BlockView& block) const {
    const uint32_t first_column = block.first_column();
    for_each_pack([&](int place, Values values) {
      scale(values, params_.scaling.after, block.part.post, first_column + place);
      cuda::write_floats<width>(params_.dtype, block.part.out, offset_of(block, out_operand, place),
                                values.data());
    });
  }

  // Every thread of the thread block must call this.
  __device__ __forceinline__ void quantize(const BlockView& block) const {
    const Quantizer quantizer(params_.out_dtype, largest_in_block(), params_.scaling.after);
    if (!block.exists()) return;
    with_codes(params_.out_dtype, [&]<DType codes>() {
      for_each_pack([&](int place, const Values& values) {
        store_codes<codes, width>(block.part.out + offset_of(block, out_operand, place),
                                  values.data(), quantizer.factor());
      });
    });
    if (first_place() == 0) block.scale() = quantizer.scale();
  }

 private:
  // Of the team's block in the tile, and of the thread's packs in that block.
  __device__ __forceinline__ int block_start() const {
    return (thread_ >> plan_.team_bits) * params_.block;
  }
  __device__ __forceinline__ int first_place() const {
    return (thread_ & (plan_.team() - 1)) * width;
  }
  __device__ __forceinline__ int step() const { return plan_.team() * width; }

  __device__ __forceinline__ static int64_t offset_of(const BlockView& block, Operand operand,
                                                      int place) {
    return block.offset(operand) + place * (width > 1 ? 1 : block.part.column_stride[operand]);
  }

  __device__ __forceinline__ Values read(int element) const {
    Values values;
    cuda::unpack(*reinterpret_cast<const cuda::Pack<float, width>*>(buffer_ + Plan::place(element)),
                 values.data());
    return values;
  }

  __device__ __forceinline__ void write(int element, const Values& values) const {
    cuda::Pack<float, width>::store(reinterpret_cast<std::byte*>(buffer_), Plan::place(element),
                                    values.data());
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_pack(const Visitor& visit) const {
#pragma unroll 2
    for (int place = first_place(); place < params_.block; place += step()) {
      visit(place, read(block_start() + place));
    }
  }

  __device__ __forceinline__ static void scale(Values& values, float factor, const Factors& factors,
                                               uint32_t column) {
#pragma unroll
    for (int at = 0; at < width; ++at) values[at] *= factor;
    if (!factors.present) return;
    Values loaded;
    cuda::read_floats<width>(factors.dtype, factors.data, column * (width > 1 ? 1 : factors.stride),
                             loaded.data());
#pragma unroll
    for (int at = 0; at < width; ++at) values[at] *= loaded[at];
  }

  // A thread takes `radix` floats that lie `distance` apart.
  template <int distance, int radix>
  __device__ __forceinline__ void pass() const {
    if (distance >= plan_.segment()) return;
#pragma unroll 1
    for (unsigned task = thread_; task < plan_.floats / unsigned{radix}; task += plan_.threads) {
      // The place is linear in the bits of an index, and the first shares none with the steps.
      const int first = Plan::place(task / distance * distance * radix + task % distance);
      const auto element = [&](int at) -> float& {
        const int step = Plan::place(at * distance);
        return buffer_[(first ^ step % 32) + step / 32 * 32];
      };
      std::array<float, radix> values;
#pragma unroll
      for (int at = 0; at < radix; ++at) values[at] = element(at);
      transform(values, distance, plan_.segment());
#pragma unroll
      for (int at = 0; at < radix; ++at) element(at) = values[at];
    }
    __syncthreads();
  }

  // Joins the runs of each segment.
  template <int radix = 2>
  __device__ __forceinline__ void last_pass() const {
    if constexpr (radix * Plan::run <= max_block) {
      plan_.segment() == radix* Plan::run ? pass<Plan::run, radix>() : last_pass<2 * radix>();
    }
  }

  // sums += the base's rows from `first_row` on, times the columns whose first element is `top`.
  __device__ __forceinline__ void add_products(std::array<Values, Plan::row_group>& sums,
                                               int first_row, int top) const {
    using Weights = cuda::Pack<float, Plan::row_group>;
#pragma unroll 4
    for (int from = 0; from < plan_.order; ++from) {
      const Values inputs = read(top + (from << plan_.segment_bits));
      const Weights weights = *reinterpret_cast<const Weights*>(
          buffer_ + plan_.floats + from * plan_.padded_order() + first_row);
#pragma unroll
      for (int at = 0; at < Plan::row_group * width; ++at) {
        float& sum = sums[at / width][at % width];
        sum = fmaf(weights[at / width], inputs[at % width], sum);
      }
    }
  }

  __device__ __forceinline__ float largest_in_block() const {
    uint32_t largest = 0;
    for_each_pack([&](int, const Values& values) {
      largest = max(largest, largest_bits<width>(values.data()));
    });
    largest = largest_among_lanes(largest, plan_.team());
    if (const int warps = plan_.team() / cuda::warp_size; warps > 1) {
      float* const offered = buffer_ + plan_.largest_start();
      const int warp = thread_ / cuda::warp_size;
      if (thread_ % cuda::warp_size == 0) offered[warp] = __uint_as_float(largest);
      __syncthreads();
      largest =
          largest_among_lanes(__float_as_uint(offered[warp ^ (thread_ & (warps - 1))]), warps);
    }
    return __uint_as_float(largest);
  }

  const Params& params_;
  const Plan& plan_;
  float* buffer_;

  // Read afresh for each tile, or every step's addresses would hold registers throughout.
  int thread_ =
      static_cast<int>(threadIdx.x / cuda::warp_size * cuda::warp_size + cuda::unhoisted_lane());
};

template <Memory memory, int width>
__global__ void __launch_bounds__(Plan::most_threads, 1)
    buffered_kernel(const __grid_constant__ Params params, const __grid_constant__ Plan plan,
                    const __grid_constant__ Base base, float* workspace) {
  extern __shared__ __align__(cuda::widest_access) float shared[];
  cuda::allow_next_kernel();
  float* const buffer = memory == Memory::shared ? shared : workspace + blockIdx.x * plan.size();
  cuda::wait_for_previous_kernel();
  Worker<width>(params, plan, buffer).prepare_buffer(base);

  for (uint32_t tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    const Worker<width> worker(params, plan, buffer);
    __syncthreads();
    if (const BlockView block = worker.block_in(tile); block.exists()) {
      if (params.dtype == DType::float16) {
        worker.template load<cuda::Float16>(block);
      } else if (params.dtype == DType::bfloat16) {
        worker.template load<cuda::BFloat16>(block);
      } else {
        worker.template load<float>(block);
      }
    }
    __syncthreads();

    worker.butterfly_passes();
    if (plan.order > 0) worker.mix_segments();

    if (const BlockView block = worker.block_in(tile); !is_float(params.out_dtype)) {
      worker.quantize(block);
    } else if (block.exists()) {
      worker.store(block);
    }
  }
}

const char* refuse_shared(const Problem& problem, const Device& device) {
  const bool fits = blocks_in_shared_memory(device, Plan(problem).bytes()) > 0;
  return fits ? nullptr : "needs more shared memory than this GPU has";
}

// One for each multiprocessor at most, so that they stay in the L2.
uint32_t workspace_buffers(const Problem& problem, const Device& device) {
  const int64_t elements = problem.parts[0].loops.elements() + problem.parts[1].loops.elements();
  const int64_t tiles = ceil_div(elements, problem.block * Plan(problem).blocks);
  return static_cast<uint32_t>(std::min<int64_t>(tiles, device.multiprocessors));
}

size_t workspace(const Problem& problem, const Device& device) {
  return size_t{workspace_buffers(problem, device)} * Plan(problem).bytes();
}

template <Memory memory>
void prepare() {
  const auto load = [](auto kernel) {
    memory == Memory::shared ? load_with_all_shared_memory(kernel) : cuda::load_kernel(kernel);
  };
  load(buffered_kernel<memory, 1>);
  load(buffered_kernel<memory, dense_width>);
}

template <Memory memory>
void run(const Problem& problem, const Launch& launch) {
  const Plan plan(problem);
  const bool in_packs = plan.segment() >= dense_width && refuse_dense(problem) == nullptr;
  const auto kernel = in_packs ? buffered_kernel<memory, dense_width> : buffered_kernel<memory, 1>;
  const uint32_t resident =
      memory == Memory::shared
          ? resident_blocks(launch.device(), Plan::most_threads / plan.threads, plan.bytes())
          : workspace_buffers(problem, launch.device());
  launch_slices(problem, problem.block, plan.blocks, [&](const Params& params) {
    const cuda::Grid grid{
        .blocks = std::min(params.tiles, resident),
        .threads = static_cast<unsigned>(plan.threads),
        .shared_bytes = static_cast<unsigned>(memory == Memory::shared ? plan.bytes() : 0),
        .starts_early = true};
    cuda::launch_kernel(kernel, grid, launch, params, plan, problem.base,
                        static_cast<float*>(launch.workspace));
  });
}

}  // namespace

const Kernel<Problem> cuda_shared{.name = "cuda_shared",
                                  .target = Target::cuda,
                                  .refuse = refuse_shared,
                                  .prepare = prepare<Memory::shared>,
                                  .run = run<Memory::shared>};

const Kernel<Problem> cuda_workspace{.name = "cuda_workspace",
                                     .target = Target::cuda,
                                     .workspace = workspace,
                                     .prepare = prepare<Memory::workspace>,
                                     .run = run<Memory::workspace>};

}  // namespace treadle::hadamard
