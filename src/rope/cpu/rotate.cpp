// Rotary embedding on the CPU, through small float copies of each head.
#include <array>

#include "cpu/runs.h"
#include "cpu/simd.h"
#include "cpu/turn.h"
#include "rope/kernels.h"

namespace treadle::rope::TREADLE_ISA {
namespace {

using cpu::Vec;

constexpr int64_t most_pairs = 256;

// The cosines and sines that were last asked for, which a token's other heads will want too.
class LatestTurns {
 public:
  LatestTurns(const Angles& angles, bool reversed) : angles_(angles), reversed_(reversed) {}

  const cpu::Turns& of(const cpu::Run<operand_count>& run) {
    const int64_t position = angles_.position(run.offsets[token_operand]);
    const std::array wanted{position, run.column, run.count};
    if (wanted == held_) return turns_;
    turns_.read(angles_, position, run.column, run.count);
    if (reversed_) turns_.reverse();
    held_ = wanted;
    return turns_;
  }

 private:
  alignas(Vec) std::array<float, most_pairs> cos_{};
  alignas(Vec) std::array<float, most_pairs> sin_{};
  cpu::Turns turns_{cos_.data(), sin_.data()};
  const Angles& angles_;
  bool reversed_;
  std::array<int64_t, 3> held_{};
};

void turn_pairs(const Problem& problem, int64_t begin, int64_t end) {
  const DType dtype = problem.dtype;
  const int64_t bytes = size_of(dtype);
  const int64_t out_partner = problem.partner[out_operand];
  const int64_t x_partner = problem.partner[x_operand];
  const int64_t out_stride = problem.pairs.column_stride(out_operand);
  const int64_t x_stride = problem.pairs.column_stride(x_operand);
  LatestTurns latest(problem.angles, problem.reversed);
  alignas(Vec) std::array<float, 2 * most_pairs> channels{};
  float* const firsts = channels.data();
  float* const seconds = firsts + most_pairs;

  cpu::for_each_run(problem.pairs, begin, end, most_pairs, [&](const cpu::Run<operand_count>& run) {
    const std::byte* x = problem.x + run.offsets[x_operand] * bytes;
    std::byte* out = problem.out + run.offsets[out_operand] * bytes;
    const cpu::Turns& turns = latest.of(run);
    if (problem.interleaved) {
      cpu::read_floats(dtype, x, x_partner, 2 * run.count, channels.data());
      turns.turn_neighbours(channels.data());
      cpu::write_floats(dtype, out, out_partner, 2 * run.count, channels.data());
    } else {
      cpu::read_floats(dtype, x, x_stride, run.count, firsts);
      cpu::read_floats(dtype, x + x_partner * bytes, x_stride, run.count, seconds);
      turns.turn_halves(firsts, seconds);
      cpu::write_floats(dtype, out, out_stride, run.count, firsts);
      cpu::write_floats(dtype, out + out_partner * bytes, out_stride, run.count, seconds);
    }
  });
}

void copy_rest(DType dtype, const Rest& rest, int64_t begin, int64_t end) {
  alignas(Vec) std::array<float, most_pairs> channels{};
  cpu::for_each_run(rest.loops, begin, end, channels.size(), [&](const cpu::Run<2>& run) {
    cpu::read_floats(dtype, rest.x + run.offsets[x_operand] * size_of(dtype),
                     rest.loops.column_stride(x_operand), run.count, channels.data());
    cpu::write_floats(dtype, rest.out + run.offsets[out_operand] * size_of(dtype),
                      rest.loops.column_stride(out_operand), run.count, channels.data());
  });
}

void run(const Problem& problem, const Launch& launch) {
  cpu::share_elements(launch.device(), problem.pairs.elements(), most_pairs,
                      [&](int64_t begin, int64_t end) { turn_pairs(problem, begin, end); });
  cpu::share_elements(
      launch.device(), problem.rest.loops.elements(), most_pairs,
      [&](int64_t begin, int64_t end) { copy_rest(problem.dtype, problem.rest, begin, end); });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::rope::TREADLE_ISA
