// The gradients of gated activations on the CPU. Whole vectors of dense or interleaved rows go
// straight from memory to memory, and everything else through the same loop on small float copies.
#include <array>

#include "core/activation_slopes.h"
#include "cpu/activation.h"
#include "cpu/runs.h"
#include "cpu/simd.h"
#include "cpu/zip.h"
#include "glu/backward/kernels.h"

namespace treadle::glu::backward::TREADLE_ISA {
namespace {

using cpu::lanes;
using cpu::Vec;

constexpr int64_t longest_copy = 256;

// `count` is a multiple of `lanes`.
using VectorLoop = void (*)(Arrays arrays, int64_t count, Gating gating, bool has_value);

template <class Element, Activation activation, bool interleaved>
void differentiate_vectors(Arrays arrays, int64_t count, Gating gating, bool has_value) {
  const auto load = [](const std::byte* data, int64_t at) TREADLE_INLINE_LAMBDA {
    cpu::prefetch_ahead(reinterpret_cast<const Element*>(data) + at);
    return cpu::load(reinterpret_cast<const Element*>(data) + at);
  };
  const auto store = [](std::byte* data, int64_t at, Vec v) TREADLE_INLINE_LAMBDA {
    cpu::prefetch_ahead(reinterpret_cast<Element*>(data) + at);
    cpu::store(reinterpret_cast<Element*>(data) + at, v);
  };
  const auto partials = [&](Vec gates, Vec values) TREADLE_INLINE_LAMBDA {
    return Slopes<cpu::ActivationMath>::gated<activation>(gates, values, gating);
  };
  for (int64_t at = 0; at < count; at += lanes) {
    const Vec d_out = load(arrays.d_out, at);
    if constexpr (interleaved) {
      const Vec low = load(arrays.gate, 2 * at);
      const Vec high = load(arrays.gate, 2 * at + lanes);
      const auto [by_gate, by_value] =
          partials(cpu::even_lanes(low, high), cpu::odd_lanes(low, high));
      const Vec d_gate = d_out * by_gate;
      const Vec d_value = d_out * by_value;
      store(arrays.d_gate, 2 * at, cpu::zipped<0>(d_gate, d_value));
      store(arrays.d_gate, 2 * at + lanes, cpu::zipped<1>(d_gate, d_value));
    } else {
      const auto [by_gate, by_value] =
          partials(load(arrays.gate, at), has_value ? load(arrays.value, at) : cpu::splat(1));
      store(arrays.d_gate, at, d_out * by_gate);
      if (has_value) store(arrays.d_value, at, d_out * by_value);
    }
  }
}

template <bool interleaved>
VectorLoop vector_loop(DType dtype, Activation chosen) {
  VectorLoop loop = nullptr;
  cpu::with_element(dtype, [&]<class Element>(Element) {
    with_activation(chosen, [&]<Activation activation>() {
      loop = differentiate_vectors<Element, activation, interleaved>;
    });
  });
  return loop;
}

// The loop that can work on the tensors themselves, or null.
VectorLoop direct_loop(const Problem& problem) {
  const Activation activation = problem.gating.activation;
  if (problem.is_interleaved()) return vector_loop<true>(problem.dtype, activation);
  return problem.has_dense_rows() ? vector_loop<false>(problem.dtype, activation) : nullptr;
}

void differentiate_elements(const Problem& problem, int64_t begin, int64_t end) {
  const DType dtype = problem.dtype;
  const auto& stride = problem.loops.loop[0].stride;
  const VectorLoop direct = direct_loop(problem);
  const VectorLoop on_floats = vector_loop<false>(DType::float32, problem.gating.activation);
  alignas(Vec) std::array<std::array<float, longest_copy>, operand_count> copies{};
  const auto bytes = [&](Operand operand) {
    return reinterpret_cast<std::byte*>(&copies[operand]);
  };
  const Arrays floats{bytes(d_gate_operand), bytes(d_value_operand), bytes(d_out_operand),
                      bytes(gate_operand), bytes(value_operand)};

  const int64_t longest = direct != nullptr ? end - begin : longest_copy;
  cpu::for_each_run(problem.loops, begin, end, longest, [&](const cpu::Run<operand_count>& run) {
    const Arrays first = problem.arrays.from(run.offsets, size_of(dtype));
    const int64_t done = direct != nullptr ? run.count - run.count % lanes : 0;
    if (done > 0) direct(first, done, problem.gating, problem.has_value);
    const int64_t rest = run.count - done;
    if (rest == 0) return;

    const auto skipped = [&](Operand operand) { return done * stride[operand] * size_of(dtype); };
    const auto read = [&](const std::byte* data, Operand operand) {
      cpu::read_floats(dtype, data + skipped(operand), stride[operand], rest,
                       copies[operand].data());
    };
    const auto write = [&](std::byte* data, Operand operand) {
      cpu::write_floats(dtype, data + skipped(operand), stride[operand], rest,
                        copies[operand].data());
    };
    read(first.d_out, d_out_operand);
    read(first.gate, gate_operand);
    if (problem.has_value) read(first.value, value_operand);
    on_floats(floats, round_up(rest, lanes), problem.gating, problem.has_value);
    write(first.d_gate, d_gate_operand);
    if (problem.has_value) write(first.d_value, d_value_operand);
  });
}

void run(const Problem& problem, const Launch& launch) {
  cpu::share_elements(
      launch.device(), problem.loops.elements(), longest_copy,
      [&](int64_t begin, int64_t end) { differentiate_elements(problem, begin, end); });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::glu::backward::TREADLE_ISA
