// Rotary embedding on the GPU. A thread turns `width` pairs, which it reads as two packs.
#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "cuda/turn.cuh"
#include "rope/kernels.h"

namespace treadle::rope {
namespace {

constexpr int threads = 128;

template <class Element, bool dense>
constexpr int width_of = dense ? cuda::widest_pack<Element> : 1;

struct TurnParams {
  std::byte* out;
  const std::byte* x;
  Offsets<operand_count> origin;
  Offsets<2> second_pack;  // from the first
  Angles angles;
  bool interleaved;
  bool reversed;
  Fault* fault;
  cuda::Walk<operand_count> walk;
};

template <class Element, int width>
__global__ void __launch_bounds__(threads) turn_kernel(const __grid_constant__ TurnParams params) {
  using Pack = cuda::Pack<Element, width>;
  cuda::allow_next_kernel();
  const uint32_t index = blockIdx.x * threads + threadIdx.x;
  const Offsets<operand_count> offsets = params.walk.locate<1>(index, 0)[0];
  const auto at = [&](Operand operand) { return params.origin[operand] + offsets[operand]; };

  cuda::wait_for_previous_kernel();
  if (index >= params.walk.packs()) return;
  const Pack first = Pack::load(params.x, at(x_operand));
  const Pack second = Pack::load(params.x, at(x_operand) + params.second_pack[x_operand]);
  const Angles& angles = params.angles;
  const int64_t position = angles.position(at(token_operand));
  if (position < 0 || position >= angles.rows) {
    *params.fault = Fault::bad_positions;
    return;
  }

  cuda::Turns<width> turns(angles, position, at(pair_operand));
  if (params.reversed) turns.reverse();
  float channels[2 * width];
  cuda::unpack(first, channels);
  cuda::unpack(second, channels + width);
  if (params.interleaved) {
    turns.turn_neighbours(channels);
  } else {
    turns.turn_halves(channels, channels + width);
  }
  Pack::store(params.out, at(out_operand), channels);
  Pack::store(params.out, at(out_operand) + params.second_pack[out_operand], channels + width);
}

struct CopyParams {
  std::byte* out;
  const std::byte* x;
  cuda::Walk<2> walk;
};

template <class Element, int width>
__global__ void __launch_bounds__(threads) copy_kernel(const __grid_constant__ CopyParams params) {
  using Pack = cuda::Pack<Element, width>;
  cuda::allow_next_kernel();
  const uint32_t index = blockIdx.x * threads + threadIdx.x;
  const Offsets<2> offsets = params.walk.locate<1>(index, 0)[0];

  cuda::wait_for_previous_kernel();
  if (index >= params.walk.packs()) return;
  *reinterpret_cast<Pack*>(params.out + offsets[out_operand] * int64_t{sizeof(Element)}) =
      Pack::load(params.x, offsets[x_operand]);
}

cuda::Grid grid_for(uint32_t packs) {
  return {.blocks = ceil_div(packs, threads), .threads = threads, .starts_early = true};
}

template <class Element, int width>
void turn_pairs(const Problem& problem, const Launch& launch) {
  // Neighbouring pairs fill the first pack, and then the second.
  const int64_t packs_apart = problem.interleaved ? width : 1;
  cuda::for_each_slice(cuda::Slice<operand_count>{problem.pairs}, [&](const auto& slice) {
    const TurnParams params{.out = problem.out,
                            .x = problem.x,
                            .origin = slice.origin,
                            .second_pack = {packs_apart * problem.partner[out_operand],
                                            packs_apart * problem.partner[x_operand]},
                            .angles = problem.angles,
                            .interleaved = problem.interleaved,
                            .reversed = problem.reversed,
                            .fault = cuda::fault_flag_of(launch),
                            .walk = {slice.loops, width}};
    cuda::launch_kernel(turn_kernel<Element, width>, grid_for(params.walk.packs()), launch, params);
  });
}

template <class Element, int width>
void copy_rest(const Rest& rest, const Launch& launch) {
  constexpr int64_t bytes = sizeof(Element);
  cuda::for_each_slice(cuda::Slice<2>{rest.loops}, [&](const auto& slice) {
    const CopyParams params{.out = rest.out + slice.origin[out_operand] * bytes,
                            .x = rest.x + slice.origin[x_operand] * bytes,
                            .walk = {slice.loops, width}};
    cuda::launch_kernel(copy_kernel<Element, width>, grid_for(params.walk.packs()), launch, params);
  });
}

template <bool dense>
void run(const Problem& problem, const Launch& launch) {
  cuda::with_element(problem.dtype, [&]<class Element>() {
    turn_pairs<Element, width_of<Element, dense>>(problem, launch);
    copy_rest<Element, width_of<Element, dense>>(problem.rest, launch);
  });
}

template <bool dense>
void prepare() {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    cuda::with_element(dtype, [&]<class Element>() {
      cuda::load_kernel(turn_kernel<Element, width_of<Element, dense>>);
      cuda::load_kernel(copy_kernel<Element, width_of<Element, dense>>);
    });
  }
}

const char* refuse_dense(const Problem& problem, const Device& /*device*/) {
  const auto& pairs = problem.pairs;
  const int width = cuda::widest_access / size_of(problem.dtype);
  if (pairs.columns() == 0 || pairs.columns() % width != 0 ||
      problem.rest.loops.columns() % width != 0) {
    return "needs pairs and remaining channels that fill whole 16-byte packs";
  }
  const auto has_packs = [&](Operand operand, const std::byte* data) {
    return pairs.column_stride(operand) == (problem.interleaved ? 2 : 1) &&
           cuda::has_aligned_rows(pairs, operand, data, problem.dtype);
  };
  const bool in_packs = has_packs(out_operand, problem.out) && has_packs(x_operand, problem.x) &&
                        cuda::has_packs(problem.angles, width);
  return in_packs ? nullptr : "needs dense rows that are aligned to 16 bytes";
}

}  // namespace

const Kernel<Problem> cuda_dense{.name = "cuda_dense",
                                 .target = Target::cuda,
                                 .refuse = refuse_dense,
                                 .prepare = prepare<true>,
                                 .run = run<true>};

const Kernel<Problem> cuda_strided{
    .name = "cuda_strided", .target = Target::cuda, .prepare = prepare<false>, .run = run<false>};

}  // namespace treadle::rope
