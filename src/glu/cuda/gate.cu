// Gated activations on the GPU. A thread starts all its loads, then computes and stores.
#include "cuda/activation.cuh"
#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "glu/kernels.h"

namespace treadle::glu {
namespace {

// How a thread reads its gates and values.
enum class Access : uint8_t {
  dense,        // 16 bytes of each
  interleaved,  // 32 bytes that hold both
  strided,      // one element of each
};

template <class Element, Access access>
struct Tile {
  static constexpr int threads = 128;
  static constexpr int width = access == Access::strided ? 1 : cuda::widest_pack<Element>;
  static constexpr int packs_per_thread = access == Access::strided ? 4 : 2;
  static constexpr int packs = threads * packs_per_thread;
};

struct Params {
  std::byte* out;
  const std::byte* gate;
  const std::byte* value;
  Gating gating;
  cuda::Walk<operand_count> walk;
};

// The inputs of one pack of results.
template <class Element, Access access>
struct Inputs {
  static constexpr int width = Tile<Element, access>::width;
  using Pack = cuda::Pack<Element, width>;

  Pack first;
  Pack second;

  __device__ static Inputs load(const Params& params, const Offsets<operand_count>& offsets) {
    const int64_t start = offsets[gate_operand];
    return {Pack::load(params.gate, start), access == Access::interleaved
                                                ? Pack::load(params.gate, start + width)
                                                : Pack::load(params.value, offsets[value_operand])};
  }

  __device__ float in_order(int at) const { return at < width ? first[at] : second[at - width]; }
  __device__ float gate(int at) const {
    return in_order(access == Access::interleaved ? 2 * at : at);
  }
  __device__ float value(int at) const {
    return in_order(access == Access::interleaved ? 2 * at + 1 : width + at);
  }
};

template <class Element, Access access>
__global__ void __launch_bounds__(Tile<Element, access>::threads)
    gate_kernel(const __grid_constant__ Params params) {
  using T = Tile<Element, access>;
  cuda::allow_next_kernel();
  const uint32_t first = blockIdx.x * T::packs + threadIdx.x;
  const auto offsets = params.walk.locate<T::packs_per_thread>(first, T::threads);
  const auto exists = [&](int pack) { return first + pack * T::threads < params.walk.packs(); };

  cuda::wait_for_previous_kernel();
  Inputs<Element, access> inputs[T::packs_per_thread]{};
#pragma unroll
  for (int pack = 0; pack < T::packs_per_thread; ++pack) {
    if (exists(pack)) inputs[pack] = Inputs<Element, access>::load(params, offsets[pack]);
  }

  with_activation(params.gating.activation, [&]<Activation activation>() {
#pragma unroll
    for (int pack = 0; pack < T::packs_per_thread; ++pack) {
      if (!exists(pack)) return;
      float results[T::width];
#pragma unroll
      for (int at = 0; at < T::width; ++at) {
        results[at] = cuda::Activations::gated<activation>(inputs[pack].gate(at),
                                                           inputs[pack].value(at), params.gating);
      }
      cuda::Pack<Element, T::width>::store(params.out, offsets[pack][out_operand], results);
    }
  });
}

using Slice = cuda::Slice<operand_count>;

template <class Element, Access access>
void launch_slices(const Problem& problem, const Slice& whole, const Launch& launch) {
  using T = Tile<Element, access>;
  cuda::for_each_slice(whole, [&](const Slice& slice) {
    const int bytes = size_of(problem.dtype);
    const Params params{.out = problem.out + slice.origin[out_operand] * bytes,
                        .gate = problem.gate + slice.origin[gate_operand] * bytes,
                        .value = problem.value + slice.origin[value_operand] * bytes,
                        .gating = problem.gating,
                        .walk = {slice.loops, T::width}};
    const cuda::Grid grid{.blocks = ceil_div(params.walk.packs(), T::packs),
                          .threads = T::threads,
                          .starts_early = true};
    cuda::launch_kernel(gate_kernel<Element, access>, grid, launch, params);
  });
}

// Columns that do not fill a pack get a launch of their own.
template <Access access>
void run(const Problem& problem, const Launch& launch) {
  cuda::with_element(problem.dtype, [&]<class Element>() {
    const Slice whole{problem.loops};
    const int64_t columns = problem.loops.columns();
    const int64_t in_packs = columns - columns % Tile<Element, access>::width;
    launch_slices<Element, access>(problem, whole.narrowed(0, 0, in_packs), launch);
    launch_slices<Element, Access::strided>(problem, whole.narrowed(0, in_packs, columns), launch);
  });
}

template <Access access>
void prepare() {
  cuda::load_kernel(gate_kernel<cuda::Float16, access>);
  cuda::load_kernel(gate_kernel<cuda::BFloat16, access>);
  cuda::load_kernel(gate_kernel<float, access>);
}

template <Access access>
const char* refuse(const Problem& problem, const Device& /*device*/) {
  const auto& loops = problem.loops;
  const auto is_dense = [&](Operand operand) { return loops.column_stride(operand) == 1; };
  const auto is_aligned = [&](Operand operand, const std::byte* data) {
    return cuda::has_aligned_rows(loops, operand, data, problem.dtype);
  };
  if (!is_dense(out_operand)) return "needs an output with dense rows";
  if (access == Access::interleaved) {
    if (!problem.is_interleaved()) return "needs gates and values that alternate in memory";
  } else if (!is_dense(gate_operand) || !is_dense(value_operand)) {
    return "needs gates and values in dense rows";
  }
  const bool aligned = is_aligned(out_operand, problem.out) &&
                       is_aligned(gate_operand, problem.gate) &&
                       (access == Access::interleaved || is_aligned(value_operand, problem.value));
  return aligned ? nullptr : "needs rows that are aligned to 16 bytes";
}

template <Access access>
constexpr Kernel<Problem> table_row(const char* name) {
  return {.name = name,
          .target = Target::cuda,
          .refuse = access == Access::strided ? nullptr : refuse<access>,
          .prepare = prepare<access>,
          .run = run<access>};
}

}  // namespace

const Kernel<Problem> cuda_dense = table_row<Access::dense>("cuda_dense");
const Kernel<Problem> cuda_interleaved = table_row<Access::interleaved>("cuda_interleaved");
const Kernel<Problem> cuda_strided = table_row<Access::strided>("cuda_strided");

}  // namespace treadle::glu
