// Gated activations on the CPU. Whole vectors of dense or interleaved rows go straight from memory
// to memory, and everything else through the same loop on small float copies.
#include <array>

#include "cpu/activation.h"
#include "cpu/runs.h"
#include "cpu/simd.h"
#include "glu/kernels.h"

namespace treadle::glu::TREADLE_ISA {
namespace {

using cpu::lanes;
using cpu::Vec;

constexpr int64_t longest_copy = 256;

// `count` is a multiple of `lanes`.
using VectorLoop = void (*)(void* out, const void* gate, const void* value, int64_t count,
                            Gating gating);

template <class Element, Activation activation, bool interleaved>
void gate_vectors(void* out, const void* gate, const void* value, int64_t count, Gating gating) {
  int64_t at = 0;
  if constexpr (std::is_same_v<Element, cpu::BFloat16> && !interleaved) {
    for (constexpr int step = 2 * lanes; at + step <= count; at += step) {
      const auto* first = static_cast<const Element*>(gate) + at;
      const auto* second = static_cast<const Element*>(value) + at;
      auto* results = static_cast<Element*>(out) + at;
      cpu::prefetch_ahead(first);
      cpu::prefetch_ahead(second);
      cpu::prefetch_ahead(results);
      const auto gates = cpu::load_unzipped(first);
      const auto values = cpu::load_unzipped(second);
      cpu::store_zipped(results, cpu::Activations::gated<activation>(gates[0], values[0], gating),
                        cpu::Activations::gated<activation>(gates[1], values[1], gating));
    }
  }
  for (; at < count; at += lanes) {
    const auto* first = static_cast<const Element*>(gate) + (interleaved ? 2 * at : at);
    const auto* second = interleaved ? first + lanes : static_cast<const Element*>(value) + at;
    auto* results = static_cast<Element*>(out) + at;
    cpu::prefetch_ahead(first);
    cpu::prefetch_ahead(second);
    cpu::prefetch_ahead(results);
    const Vec a = cpu::load(first);
    const Vec b = cpu::load(second);
    const Vec gates = interleaved ? cpu::even_lanes(a, b) : a;
    const Vec values = interleaved ? cpu::odd_lanes(a, b) : b;
    cpu::store(results, cpu::Activations::gated<activation>(gates, values, gating));
  }
}

template <bool interleaved>
VectorLoop vector_loop(DType dtype, Activation chosen) {
  VectorLoop loop = nullptr;
  cpu::with_element(dtype, [&]<class Element>(Element) {
    with_activation(chosen, [&]<Activation activation>() {
      loop = gate_vectors<Element, activation, interleaved>;
    });
  });
  return loop;
}

// The loop that can work on the tensors themselves, or null.
VectorLoop direct_loop(const Problem& problem) {
  const auto is_dense = [&](Operand operand) { return problem.loops.column_stride(operand) == 1; };
  if (!is_dense(out_operand)) return nullptr;
  if (problem.is_interleaved()) return vector_loop<true>(problem.dtype, problem.gating.activation);
  if (!is_dense(gate_operand) || !is_dense(value_operand)) return nullptr;
  return vector_loop<false>(problem.dtype, problem.gating.activation);
}

void gate_elements(const Problem& problem, int64_t begin, int64_t end) {
  const DType dtype = problem.dtype;
  const Gating gating = problem.gating;
  const auto& loops = problem.loops;
  const VectorLoop direct = direct_loop(problem);
  const VectorLoop on_floats = vector_loop<false>(DType::float32, gating.activation);
  alignas(Vec) std::array<float, longest_copy> gates{};
  alignas(Vec) std::array<float, longest_copy> values{};
  alignas(Vec) std::array<float, longest_copy> results{};

  const int64_t longest = direct != nullptr ? end - begin : longest_copy;
  cpu::for_each_run(loops, begin, end, longest, [&](const cpu::Run<operand_count>& run) {
    const auto at = [&](auto* data, Operand operand, int64_t column) {
      return data + (run.offsets[operand] + column * loops.column_stride(operand)) * size_of(dtype);
    };
    const int64_t done = direct != nullptr ? run.count - run.count % lanes : 0;
    if (done > 0) {
      direct(at(problem.out, out_operand, 0), at(problem.gate, gate_operand, 0),
             at(problem.value, value_operand, 0), done, gating);
    }
    const int64_t rest = run.count - done;
    if (rest == 0) return;
    cpu::read_floats(dtype, at(problem.gate, gate_operand, done), loops.column_stride(gate_operand),
                     rest, gates.data());
    cpu::read_floats(dtype, at(problem.value, value_operand, done),
                     loops.column_stride(value_operand), rest, values.data());
    on_floats(results.data(), gates.data(), values.data(), round_up(rest, lanes), gating);
    cpu::write_floats(dtype, at(problem.out, out_operand, done), loops.column_stride(out_operand),
                      rest, results.data());
  });
}

void run(const Problem& problem, const Launch& launch) {
  cpu::share_elements(launch.device(), problem.loops.elements(), longest_copy,
                      [&](int64_t begin, int64_t end) { gate_elements(problem, begin, end); });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::glu::TREADLE_ISA
