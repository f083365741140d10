// The gradients of a merge on the CPU, through float copies of each row.
#include <algorithm>

#include "cpu/runs.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "merge/backward/kernels.h"

namespace treadle::merge::backward::TREADLE_ISA {
namespace {

using cpu::lanes;
using cpu::Vec;

void differentiate_rows(const Problem& problem, int64_t begin, int64_t end) {
  const merge::Problem& forward = problem.forward;
  const int64_t channels = forward.shape[channel_axis];
  const int64_t padded = round_up(channels, lanes);
  const cpu::Scratch<float> d_out(padded);
  const cpu::Scratch<float> values(padded);
  const cpu::Scratch<float> gradients(padded);
  std::fill_n(d_out.data(), padded, 0.0F);
  std::fill_n(values.data(), padded, 0.0F);

  cpu::for_each_run(forward.indices(), begin, end, channels, [&](const auto& run) {
    const Index& row = run.offsets;
    const auto read = [&](const Part& part, float* floats) {
      cpu::read_floats(part.dtype, part.out_at(row), part.out.stride[channel_axis], channels,
                       floats);
    };
    read(forward.result, d_out.data());
    problem.differentiate(
        row, true, [&](const Part& part, const Part* d_part, bool has_keys, float weight) {
          Vec products{};
          if (has_keys) {
            read(part, values.data());
            for (int64_t at = 0; at < channels; at += lanes) {
              const Vec arriving = cpu::load(&d_out[at]);
              products = cpu::fma(arriving, cpu::load(&values[at]), products);
              cpu::store(&gradients[at], arriving * weight);
            }
          } else {
            std::fill_n(gradients.data(), channels, 0.0F);
          }
          cpu::write_floats(d_part->dtype, d_part->out_at(row), d_part->out.stride[channel_axis],
                            channels, gradients.data());
          return cpu::reduce_add(products);
        });
  });
}

void run(const Problem& problem, const Launch& launch) {
  const merge::Problem& forward = problem.forward;
  cpu::share_elements(launch.device(), forward.indices().elements(), forward.shape[channel_axis],
                      [&](int64_t begin, int64_t end) { differentiate_rows(problem, begin, end); });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::merge::backward::TREADLE_ISA
