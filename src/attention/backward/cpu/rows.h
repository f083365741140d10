// The backward pass's work on single rows: reading their terms, and writing their gradients.
#pragma once

#include <array>
#include <cstdint>

#include "attention/backward/gradient.h"
#include "attention/backward/problem.h"
#include "attention/cpu/task.h"

namespace treadle::attention::backward::TREADLE_ISA {

using namespace attention::TREADLE_ISA;

// Also fills whole vectors of `d_out` with the row's, followed by zeros.
inline RowTerms read_terms(const Problem& problem, int batch, int row, int head, float* d_out) {
  const attention::Problem& call = problem.forward;
  std::array<float, max_head_dim> out;
  with_element(call.out_dtype, [&]<class Element>(Element) {
    const auto read = [&](const View& view, float* floats) {
      widen_row(view.at<const Element>(batch, row, head), view.channel_stride, call.value_dim,
                floats, [](Vec v) { return v; });
    };
    read(problem.d_out, d_out);
    read(call.out, out.data());
  });
  Vec products{};
  for (int at = 0; at < call.value_dim; at += lanes) {
    products = fma(load(d_out + at), load(&out[at]), products);
  }
  const View& d_lse = problem.d_lse;
  return RowTerms::of(*call.lse.at<float>(batch, row, head), reduce_add(products),
                      d_lse.data != nullptr ? *d_lse.at<float>(batch, row, head) : 0);
}

// One of dq, dk and dv.
struct Gradient {
  const View& view;
  DType dtype;
  int channels;

  static Gradient of_q(const Problem& problem) {
    return {problem.dq, problem.forward.dtype, problem.forward.head_dim};
  }
  static Gradient of_k(const Problem& problem) {
    return {problem.dk, problem.forward.dtype, problem.forward.head_dim};
  }
  static Gradient of_v(const Problem& problem) {
    return {problem.dv, problem.forward.dtype, problem.forward.value_dim};
  }

  // Overwrites `sums`, which fill whole vectors.
  void write(int batch, int row, int head, float* sums, float factor) const {
    for (int at = 0; at < channels; at += lanes) store(sums + at, load(sums + at) * factor);
    write_floats(dtype, address_in(view, dtype, batch, row, head), view.channel_stride, channels,
                 sums);
  }

  void clear(int batch, Rows rows, int first_head, int heads) const {
    static constexpr std::array<float, max_head_dim> zeros{};
    for (int row = rows.first; row < rows.first + rows.count; ++row) {
      for (int head = first_head; head < first_head + heads; ++head) {
        write_floats(dtype, address_in(view, dtype, batch, row, head), view.channel_stride,
                     channels, zeros.data());
      }
    }
  }
};

}  // namespace treadle::attention::backward::TREADLE_ISA
