// Rotary embedding on the CPU, through small float copies of each head.
#include <array>

#include "cpu/runs.h"
#include "cpu/simd.h"
#include "rope/kernels.h"

namespace treadle::rope::TREADLE_ISA {
namespace {

using cpu::lanes;
using cpu::Vec;

constexpr int64_t most_pairs = 256;

// The cosines and sines that were last asked for, which a token's other heads will want too.
class Turns {
 public:
  explicit Turns(const Angles& angles) : angles_(angles) {}

  void fetch(const cpu::Run<operand_count>& run) {
    const int64_t position = angles_.position(run.offsets[token_operand]);
    const std::array wanted{position, run.column, run.count};
    if (wanted == held_) return;
    held_ = wanted;
    const auto read = [&](const Table& table, float* floats) {
      const int64_t start = table.offset(position, run.column) * size_of(angles_.dtype);
      cpu::read_floats(angles_.dtype, table.data + start, table.pair_stride, run.count, floats);
    };
    read(angles_.cos, cos_.data());
    read(angles_.sin, sin_.data());
  }

  // Turns a vector of pairs, from number `at` of the run on.
  void turn(int64_t at, Vec& first, Vec& second) const {
    const Vec cos = cpu::load(&cos_[at]);
    const Vec sin = cpu::load(&sin_[at]);
    const Vec turned = cpu::fma(first, cos, -(second * sin));
    second = cpu::fma(first, sin, second * cos);
    first = turned;
  }

 private:
  alignas(Vec) std::array<float, most_pairs> cos_{};
  alignas(Vec) std::array<float, most_pairs> sin_{};
  const Angles& angles_;
  std::array<int64_t, 3> held_{};
};

// The lane map of the lower or upper half of a0, b0, a1, b1, ...
template <int half>
constexpr int zipped(int lane) {
  return (half * lanes + lane) / 2 + lane % 2 * lanes;
}

void turn_neighbours(const Turns& turns, int64_t count, float* channels) {
  for (int64_t at = 0; at < count; at += lanes, channels += lanes + lanes) {
    const Vec low = cpu::load(channels);
    const Vec high = cpu::load(channels + lanes);
    Vec first = cpu::even_lanes(low, high);
    Vec second = cpu::odd_lanes(low, high);
    turns.turn(at, first, second);
    cpu::store(channels, cpu::shuffle<zipped<0>>(first, second));
    cpu::store(channels + lanes, cpu::shuffle<zipped<1>>(first, second));
  }
}

void turn_halves(const Turns& turns, int64_t count, float* firsts, float* seconds) {
  for (int64_t at = 0; at < count; at += lanes) {
    Vec first = cpu::load(firsts + at);
    Vec second = cpu::load(seconds + at);
    turns.turn(at, first, second);
    cpu::store(firsts + at, first);
    cpu::store(seconds + at, second);
  }
}

void turn_pairs(const Problem& problem, int64_t begin, int64_t end) {
  const DType dtype = problem.dtype;
  const int64_t bytes = size_of(dtype);
  const int64_t out_partner = problem.partner[out_operand];
  const int64_t x_partner = problem.partner[x_operand];
  const int64_t out_stride = problem.pairs.column_stride(out_operand);
  const int64_t x_stride = problem.pairs.column_stride(x_operand);
  Turns turns(problem.angles);
  alignas(Vec) std::array<float, 2 * most_pairs> channels{};
  float* const firsts = channels.data();
  float* const seconds = firsts + most_pairs;

  cpu::for_each_run(problem.pairs, begin, end, most_pairs, [&](const cpu::Run<operand_count>& run) {
    const std::byte* x = problem.x + run.offsets[x_operand] * bytes;
    std::byte* out = problem.out + run.offsets[out_operand] * bytes;
    turns.fetch(run);
    if (problem.interleaved) {
      cpu::read_floats(dtype, x, x_partner, 2 * run.count, channels.data());
      turn_neighbours(turns, run.count, channels.data());
      cpu::write_floats(dtype, out, out_partner, 2 * run.count, channels.data());
    } else {
      cpu::read_floats(dtype, x, x_stride, run.count, firsts);
      cpu::read_floats(dtype, x + x_partner * bytes, x_stride, run.count, seconds);
      turn_halves(turns, run.count, firsts, seconds);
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
