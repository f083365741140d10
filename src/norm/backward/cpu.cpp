// RMS normalisation's gradients on the CPU. Rows are taken in bands, whose bounds follow from the
// shape alone. Each band has its own sum for d_weight, and those are then added in order.
#include <algorithm>
#include <array>

#include "cpu/scratch.h"
#include "norm/backward/kernels.h"
#include "norm/cpu/row.h"

namespace treadle::norm::backward::TREADLE_ISA {
namespace {

using cpu::lanes;
using cpu::Vec;
using norm::TREADLE_ISA::for_each_vector;
using norm::TREADLE_ISA::longest_stretch;
using norm::TREADLE_ISA::read_weights;
using norm::TREADLE_ISA::Row;

constexpr int64_t most_bands = 128;
constexpr int64_t fewest_band_rows = 16;  // so that the bands' sums add little traffic

// `sums` is null if d_weight is not wanted.
template <class Element, class OutElement, bool dense>
void differentiate_row(const Problem& problem, const Offsets<operand_count>& offsets,
                       const float* weights, float* sums) {
  const auto row = [&]<class Type>(Type* data, Operand operand) {
    return Row<Type, dense>{data + offsets[operand], problem.loops.column_stride(operand)};
  };
  const int64_t columns = problem.loops.columns();
  const auto x = row(reinterpret_cast<const Element*>(problem.x), x_operand);
  const auto d_out = row(reinterpret_cast<const OutElement*>(problem.d_out), d_out_operand);
  const auto d_residual =
      row(reinterpret_cast<const Element*>(problem.d_residual), d_residual_operand);
  const auto dx = row(reinterpret_cast<Element*>(problem.dx), dx_operand);

  RowTerms terms{};
  for (const float shrink : {1.0F, Scaling::shrunk}) {
    double squares = 0;
    double products = 0;
    for (int64_t begin = 0; begin < columns; begin += longest_stretch) {
      Vec square_sums{};
      Vec product_sums{};
      const int64_t end = std::min(begin + longest_stretch, columns);
      for_each_vector(begin, end, [&](int64_t at, int count) TREADLE_INLINE_LAMBDA {
        const Vec v = x.load(at, count) * shrink;
        square_sums = cpu::fma(v, v, square_sums);
        product_sums = cpu::fma(v, d_out.load(at, count) * cpu::load(weights + at), product_sums);
      });
      squares += cpu::reduce_add(square_sums);
      products += cpu::reduce_add(product_sums);
    }
    terms = RowTerms::of(problem.scaling, static_cast<float>(squares), static_cast<float>(products),
                         shrink);
    if (!problem.scaling.overflows(static_cast<float>(squares))) break;
  }

  const bool has_d_residual = problem.has_d_residual;
  for_each_vector(0, columns, [=](int64_t at, int count) TREADLE_INLINE_LAMBDA {
    const Vec normal = x.load(at, count) * terms.factor;
    const Vec arriving = d_out.load(at, count);
    const Vec across =
        cpu::fma(normal, cpu::splat(-terms.along), arriving * cpu::load(weights + at));
    const Vec bypass = has_d_residual ? d_residual.load(at, count) : Vec{};
    dx.store(at, count, cpu::fma(across, cpu::splat(terms.factor), bypass));
    if (sums != nullptr) cpu::store(sums + at, cpu::fma(arriving, normal, cpu::load(sums + at)));
  });
}

template <bool dense>
auto row_function(const Problem& problem) {
  auto* function = differentiate_row<float, float, dense>;
  cpu::with_element(problem.d_out_dtype, [&]<class Element>(Element) {
    function = problem.dtype == problem.d_out_dtype ? differentiate_row<Element, Element, dense>
                                                    : differentiate_row<float, Element, dense>;
  });
  return function;
}

// `sums` is [bands][columns padded to whole vectors].
void add_bands(const Problem& problem, const float* sums, int64_t bands, const Device& device) {
  const int64_t columns = problem.loops.columns();
  const int64_t pitch = round_up(columns, lanes);
  const int64_t granule = std::max<int64_t>(bands, 1) * lanes;  // one vector of every band
  const Row<float, false> d_weight{problem.d_weight, problem.d_weight_stride};
  cpu::share_elements(device, pitch / lanes * granule, granule, [&](int64_t begin, int64_t end) {
    const int64_t last = std::min(end / granule * lanes, columns);
    for_each_vector(begin / granule * lanes, last, [&](int64_t at, int count) {
      Vec total{};
      for (int64_t band = 0; band < bands; ++band) total += cpu::load(sums + band * pitch + at);
      d_weight.store(at, count, total);
    });
  });
}

void run(const Problem& problem, const Launch& launch) {
  const auto& loops = problem.loops;
  const int64_t columns = loops.columns();
  const int64_t pitch = round_up(columns, lanes);
  const cpu::Scratch<float> weights(pitch);
  read_weights(problem.weight, columns, weights.data());

  const int64_t band_rows =
      problem.has_d_weight ? std::max(ceil_div(loops.rows(), most_bands), fewest_band_rows) : 1;
  const int64_t band_elements = band_rows * columns;
  const int64_t bands = ceil_div(loops.rows(), band_rows);
  const cpu::Scratch<float> sums(problem.has_d_weight ? bands * pitch : 0);

  const auto differentiate =
      problem.has_dense_rows() ? row_function<true>(problem) : row_function<false>(problem);
  cpu::share_elements(
      launch.device(), loops.elements(), band_elements, [&](int64_t begin, int64_t end) {
        int64_t row = begin / columns;
        cpu::for_each_run(loops, begin, end, columns, [&](const cpu::Run<operand_count>& run) {
          float* band_sums = problem.has_d_weight ? &sums[row / band_rows * pitch] : nullptr;
          if (band_sums != nullptr && row % band_rows == 0) std::fill_n(band_sums, pitch, 0.0F);
          differentiate(problem, run.offsets, weights.data(), band_sums);
          ++row;
        });
      });
  if (problem.has_d_weight) add_bands(problem, sums.data(), bands, launch.device());
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::norm::backward::TREADLE_ISA
