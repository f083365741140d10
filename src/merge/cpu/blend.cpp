// Merges attention results on the CPU, through small float copies of each row.
#include <algorithm>
#include <array>

#include "cpu/runs.h"
#include "cpu/simd.h"
#include "merge/kernels.h"

namespace treadle::merge::TREADLE_ISA {
namespace {

using cpu::lanes;
using cpu::Vec;

constexpr int64_t longest_copy = 256;

void blend_elements(const Problem& problem, int64_t begin, int64_t end) {
  alignas(Vec) std::array<float, longest_copy> values{};
  alignas(Vec) std::array<float, longest_copy> sums{};
  cpu::for_each_run(problem.indices(), begin, end, longest_copy, [&](const auto& run) {
    std::fill_n(sums.begin(), round_up(run.count, lanes), 0.0F);
    const float factor = problem.weigh(run.offsets, [&](const Part& part, float weight) {
      cpu::read_floats(part.dtype, part.out_at(run.offsets), part.out.stride[channel_axis],
                       run.count, values.data());
      for (int64_t at = 0; at < run.count; at += lanes) {
        const Vec sum = cpu::fma(cpu::splat(weight), cpu::load(&values[at]), cpu::load(&sums[at]));
        cpu::store(&sums[at], sum);
      }
    });
    for (int64_t at = 0; at < run.count; at += lanes) {
      cpu::store(&sums[at], cpu::load(&sums[at]) * factor);
    }
    const Part& result = problem.result;
    cpu::write_floats(result.dtype, result.out_at(run.offsets), result.out.stride[channel_axis],
                      run.count, sums.data());
  });
}

void run(const Problem& problem, const Launch& launch) {
  cpu::share_elements(launch.device(), problem.indices().elements(), problem.shape[channel_axis],
                      [&](int64_t begin, int64_t end) { blend_elements(problem, begin, end); });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::merge::TREADLE_ISA
