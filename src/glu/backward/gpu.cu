// The gradients of gated activations on the GPU. A thread takes one pack of each operand.
#include "core/activation_slopes.h"
#include "cuda/activation.cuh"
#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "glu/backward/kernels.h"

namespace treadle::glu::backward {
namespace {

constexpr int threads = 128;

// Where a thread's gates and values lie, and likewise their gradients.
enum class Access : uint8_t {
  dense,        // in 16 bytes of each
  interleaved,  // in 32 bytes that hold both
  strided,      // in one element of each
};

template <class Element, Access access>
constexpr int width_of = access == Access::strided ? 1 : cuda::widest_pack<Element>;

struct Params {
  Arrays arrays;
  Gating gating;
  bool has_value;
  cuda::Walk<operand_count> walk;
};

template <class Element, Access access>
__global__ void __launch_bounds__(threads) gradient_kernel(const __grid_constant__ Params params) {
  constexpr int width = width_of<Element, access>;
  constexpr bool interleaved = access == Access::interleaved;
  using Pack = cuda::Pack<Element, width>;

  cuda::allow_next_kernel();
  const uint32_t pack = blockIdx.x * threads + threadIdx.x;
  const Offsets<operand_count> offsets = params.walk.locate<1>(pack, 0)[0];
  const Arrays& arrays = params.arrays;

  // Interleaved values start one element after their gates, and the second pack `width` after.
  constexpr int to_second = interleaved ? width - 1 : 0;
  cuda::wait_for_previous_kernel();
  if (pack >= params.walk.packs()) return;
  const Pack d_out = Pack::load(arrays.d_out, offsets[d_out_operand]);
  const Pack first = Pack::load(arrays.gate, offsets[gate_operand]);
  const Pack second = Pack::load(arrays.value, offsets[value_operand] + to_second);
  const auto input = [&](int place) {
    return place < width ? first[place] : second[place - width];
  };

  float gradients[2 * width];  // in the order of the inputs
  with_activation(params.gating.activation, [&]<Activation activation>() {
#pragma unroll
    for (int at = 0; at < width; ++at) {
      const int gate = interleaved ? 2 * at : at;
      const int value = interleaved ? 2 * at + 1 : width + at;
      const auto partials = Slopes<cuda::ActivationMath>::gated<activation>(
          input(gate), interleaved || params.has_value ? input(value) : 1, params.gating);
      gradients[gate] = d_out[at] * partials.by_gate;
      gradients[value] = d_out[at] * partials.by_value;
    }
  });
  Pack::store(arrays.d_gate, offsets[d_gate_operand], gradients);
  if (params.has_value) {
    Pack::store(arrays.d_value, offsets[d_value_operand] + to_second, gradients + width);
  }
}

using Slice = cuda::Slice<operand_count>;

template <class Element, Access access>
void launch_slices(const Problem& problem, const Slice& whole, const Launch& launch) {
  cuda::for_each_slice(whole, [&](const Slice& slice) {
    const Params params{.arrays = problem.arrays.from(slice.origin, sizeof(Element)),
                        .gating = problem.gating,
                        .has_value = problem.has_value,
                        .walk = {slice.loops, width_of<Element, access>}};
    const cuda::Grid grid{
        .blocks = ceil_div(params.walk.packs(), threads), .threads = threads, .starts_early = true};
    cuda::launch_kernel(gradient_kernel<Element, access>, grid, launch, params);
  });
}

// Columns that do not fill a pack get a launch of their own.
template <Access access>
void run(const Problem& problem, const Launch& launch) {
  cuda::with_element(problem.dtype, [&]<class Element>() {
    const Slice whole{problem.loops};
    const int64_t columns = problem.loops.columns();
    const int64_t in_packs = columns - columns % width_of<Element, access>;
    launch_slices<Element, access>(problem, whole.narrowed(0, 0, in_packs), launch);
    launch_slices<Element, Access::strided>(problem, whole.narrowed(0, in_packs, columns), launch);
  });
}

template <Access access>
void prepare() {
  cuda::load_kernel(gradient_kernel<cuda::Float16, access>);
  cuda::load_kernel(gradient_kernel<cuda::BFloat16, access>);
  cuda::load_kernel(gradient_kernel<float, access>);
}

template <Access access>
const char* refuse(const Problem& problem, const Device& /*device*/) {
  constexpr bool interleaved = access == Access::interleaved;
  if (interleaved && !problem.is_interleaved()) {
    return "needs a dense d_out, and gates and values that alternate, as their gradients must";
  }
  if (!interleaved && !problem.has_dense_rows()) return "needs dense rows";
  const Arrays& arrays = problem.arrays;
  const auto is_aligned = [&](Operand operand, const std::byte* data) {
    return cuda::has_aligned_rows(problem.loops, operand, data, problem.dtype);
  };
  const bool aligned =
      is_aligned(d_out_operand, arrays.d_out) && is_aligned(gate_operand, arrays.gate) &&
      is_aligned(d_gate_operand, arrays.d_gate) &&
      (interleaved ||
       (is_aligned(value_operand, arrays.value) && is_aligned(d_value_operand, arrays.d_value)));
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

}  // namespace treadle::glu::backward
