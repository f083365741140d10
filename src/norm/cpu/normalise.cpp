// RMS normalisation on the CPU. A thread takes whole rows, and passes over each while it is cached.
#include <algorithm>
#include <array>

#include "cpu/runs.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "norm/cpu/row.h"
#include "norm/kernels.h"

namespace treadle::norm::TREADLE_ISA {
namespace {

// Of what `values(at, count)` returns, which is called once for each vector.
template <class Values>
float sum_of_squares(int64_t columns, Values values) {
  double total = 0;
  for (int64_t begin = 0; begin < columns; begin += longest_stretch) {
    // Four sums take turns, so that no multiply-add waits for the one before.
    std::array<Vec, 4> sums{};
    const int64_t end = std::min(begin + longest_stretch, columns);
    for_each_vector(begin, end, [&](int64_t at, int count) TREADLE_INLINE_LAMBDA {
      const Vec v = values(at, count);
      sums = {sums[1], sums[2], sums[3], cpu::fma(v, v, sums[0])};
    });
    total += cpu::reduce_add((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return static_cast<float>(total);
}

// `Sum` is the element type of what is normalised: the residual if there is one, or else x.
template <class Element, class Sum, bool dense>
void normalise_row(const Problem& problem, const Offsets<operand_count>& offsets,
                   const float* weights) {
  const auto row = [&]<class Type>(Type* data, Operand operand) {
    return Row<Type, dense>{data + offsets[operand], problem.loops.column_stride(operand)};
  };
  const int64_t columns = problem.loops.columns();
  const auto x = row(reinterpret_cast<const Element*>(problem.x), x_operand);
  const auto out = row(reinterpret_cast<Element*>(problem.out), out_operand);
  const std::byte* normalised = problem.has_residual ? problem.residual : problem.x;
  const auto values = row(reinterpret_cast<const Sum*>(normalised), residual_operand);

  float squares = 0;
  if (problem.has_residual) {
    const auto residual = row(reinterpret_cast<Sum*>(problem.residual), residual_operand);
    squares = sum_of_squares(columns, [=](int64_t at, int count) TREADLE_INLINE_LAMBDA {
      const Vec sum = residual.load(at, count) + x.load(at, count);
      residual.store(at, count, sum);
      return cpu::widen<Sum>(cpu::narrow<Sum>(sum));
    });
  } else {
    squares = sum_of_squares(
        columns, [=](int64_t at, int count) TREADLE_INLINE_LAMBDA { return x.load(at, count); });
  }

  float shrink = 1;
  if (problem.scaling.overflows(squares)) {
    shrink = Scaling::shrunk;
    squares = sum_of_squares(
        columns, [=](int64_t at, int count) { return values.load(at, count) * Scaling::shrunk; });
  }

  const float factor = problem.scaling.factor(squares, shrink);
  for_each_vector(0, columns, [=](int64_t at, int count) TREADLE_INLINE_LAMBDA {
    out.store(at, count, values.load(at, count) * factor * cpu::load(weights + at));
  });
}

template <bool dense>
auto row_function(const Problem& problem) {
  auto* function = normalise_row<float, float, dense>;
  cpu::with_element(problem.dtype, [&]<class Element>(Element) {
    function = problem.residual_dtype == problem.dtype ? normalise_row<Element, Element, dense>
                                                       : normalise_row<Element, float, dense>;
  });
  return function;
}

void run(const Problem& problem, const Launch& launch) {
  const auto& loops = problem.loops;
  const int64_t columns = loops.columns();

  const cpu::Scratch<float> weights(round_up(columns, lanes));
  read_weights(problem.weight, columns, weights.data());

  const auto normalise =
      problem.has_dense_rows() ? row_function<true>(problem) : row_function<false>(problem);
  cpu::share_elements(launch.device(), loops.elements(), columns, [&](int64_t begin, int64_t end) {
    cpu::for_each_run(loops, begin, end, columns, [&](const cpu::Run<operand_count>& row) {
      normalise(problem, row.offsets, weights.data());
    });
  });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::norm::TREADLE_ISA
