// The sm80 attention kernel and its launch.
#pragma once

#include <type_traits>

#include "attention/cuda/faults.cuh"
#include "attention/sm80/block.cuh"
#include "core/kernel.h"

namespace treadle::attention::sm80 {

template <class Element>
inline constexpr DType dtype_of =
    std::is_same_v<Element, cuda::Float16> ? DType::float16 : DType::bfloat16;

// nvcc cannot launch a kernel with a struct for a template argument, so `Variant` holds the shape.
template <class Element, class Variant>
__global__ void __launch_bounds__(Variant::shape.threads(), Variant::shape.blocks_per_sm)
    forward_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH__
  constexpr Shape shape = Variant::shape;
  if constexpr (shape.is_built_for(cuda::compiled_version, dtype_of<Element>)) {
    extern __shared__ __align__(1024) unsigned char memory[];
    const Job job = arguments.jobs[blockIdx.x];
    cuda::allow_next_kernel();
    cuda::wait_for_previous_kernel();

    const Work work = Work::of<shape>(arguments.problem, job);
    Block<Element, shape>(arguments, *reinterpret_cast<Shared<shape>*>(memory), work).run();

    // Last, because once lanes have parted ways ptxas keeps nothing in uniform registers.
    check_sequences(arguments.problem, arguments.fault);
  } else {
    __trap();
  }
#endif
}

template <class Element, class Variant>
void prepare_forward() {
  constexpr Shape shape = Variant::shape;
  static_assert(sizeof(Shared<shape>) == shape.shared_bytes());
  static_assert(shape.shared_bytes() <= Shape::ampere_shared_bytes);
  if (shape.is_built_for(cuda::code_version(), dtype_of<Element>)) {
    cuda::load_kernel(forward_kernel<Element, Variant>, shape.shared_bytes());
  }
}

template <class Element, class Variant>
void launch_forward(const Problem& problem, const Launch& launch) {
  constexpr Shape shape = Variant::shape;
  const Arguments arguments{.problem = problem,
                            .jobs = {problem, Slots<shape.query_rows()>(problem).count(),
                                     ceil_div(problem.value_dim, shape.value_dim),
                                     launch.device().multiprocessors * shape.blocks_per_sm},
                            .scales = Scales(problem),
                            .in_chunks = InChunks(problem),
                            .group_size = static_cast<unsigned>(problem.group_size()),
                            .fault = cuda::fault_flag_of(launch)};
  cuda::launch_kernel(forward_kernel<Element, Variant>,
                      {.blocks = arguments.jobs.count(),
                       .threads = shape.threads(),
                       .shared_bytes = shape.shared_bytes(),
                       .starts_early = true},
                      launch, arguments);
}

// The row of the kernel table for one shape.
template <class Variant>
constexpr Kernel<Problem> forward_row(const char* name) {
  return {.name = name,
          .target = Target::cuda,
          .refuse = [](const Problem& problem,
                       const Device& device) { return refuse(problem, device, Variant::shape); },
          .prepare =
              [] {
                prepare_forward<cuda::Float16, Variant>();
                prepare_forward<cuda::BFloat16, Variant>();
              },
          .run =
              [](const Problem& problem, const Launch& launch) {
                if (problem.dtype == DType::float16) {
                  launch_forward<cuda::Float16, Variant>(problem, launch);
                } else {
                  launch_forward<cuda::BFloat16, Variant>(problem, launch);
                }
              }};
}

}  // namespace treadle::attention::sm80
