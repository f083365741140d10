#include <algorithm>
#include <cfloat>
#include <numbers>

#include "attention/decode/block.cuh"
#include "attention/decode/merge.cuh"
#include "attention/decode/rows.h"

namespace treadle::attention::decode {
namespace {

template <int head_dim>
void prepare() {
  if (cuda::code_version() < 80) return;
  cuda::load_kernel(decode_kernel<head_dim>, cuda::shared_bytes_per_sm() - shared_overhead);
  cuda::load_kernel(merge_kernel);
}

template <int head_dim>
void run(const Problem& problem, const Launch& launch, int most_queries) {
  constexpr Shape shape{head_dim};
  const Plan plan(problem, launch.device(), shape, most_queries);

  // The softmax multiplies last, and so keeps huge scores exact, unless options need them scaled.
  const bool scales_last = !plan.has_options && problem.scale >= FLT_MIN;
  auto* const workspace = static_cast<unsigned char*>(launch.workspace);
  const Arguments arguments{
      .division = {problem, plan.crew, most_queries},
      .plan = plan,
      .parts = {reinterpret_cast<Seam*>(workspace),
                reinterpret_cast<float*>(workspace + Parts::seam_bytes(launch.device()))},
      .score_scale = scales_last ? 1 : problem.scale,
      .softmax_scale = static_cast<float>((scales_last ? problem.scale : 1) * std::numbers::log2e),
      .fault = cuda::fault_flag_of(launch)};

  cuda::launch_kernel(decode_kernel<head_dim>,
                      {.blocks = static_cast<unsigned>(plan.blocks),
                       .threads = threads,
                       .shared_bytes = plan.shared_bytes,
                       .starts_early = true},
                      launch, arguments);
  if (plan.seams == 0) return;
  cuda::launch_kernel(merge_kernel,
                      {.blocks = static_cast<unsigned>(plan.seams * plan.seam_blocks),
                       .threads = threads,
                       .starts_early = true},
                      launch, arguments);
}

template <int head_dim>
constexpr Kernel<Problem> row(const char* name) {
  return {
      .name = name,
      .target = Target::cuda,
      .refuse = [](const Problem& problem,
                   const Device& device) { return refuse(problem, device, {head_dim}); },
      .suits = [](const Problem& problem, const Device&) { return suits(problem); },
      .workspace = [](const Problem& problem,
                      const Device& device) { return Parts::bytes(problem, device, {head_dim}); },
      .prepare = prepare<head_dim>,
      .run = [](const Problem& problem,
                const Launch& launch) { run<head_dim>(problem, launch, max_count); }};
}

}  // namespace

constinit const Kernel<Problem> d64 = row<64>("sm80_decode_d64");
constinit const Kernel<Problem> d128 = row<128>("sm80_decode_d128");
constinit const Kernel<Problem> d256 = row<256>("sm80_decode_d256");

void run_short_sequences(const Problem& problem, const Launch& launch, Shape shape) {
  const auto chosen = shape.head_dim == 64 ? run<64> : shape.head_dim == 128 ? run<128> : run<256>;
  chosen(problem, launch, few_queries);
}

}  // namespace treadle::attention::decode
