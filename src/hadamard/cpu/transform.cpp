// The Hadamard transform on the CPU, a run of whole blocks at a time. The early stages happen in
// registers as the run is read into a float buffer, and the later ones in that buffer.
#include <algorithm>
#include <array>

#include "core/butterfly.h"
#include "cpu/runs.h"
#include "cpu/simd.h"
#include "hadamard/cpu/base.h"
#include "hadamard/kernels.h"
#include "hadamard/quantizer.h"

namespace treadle::hadamard::TREADLE_ISA {
namespace {

using cpu::lanes;
using cpu::Vec;
using Run = cpu::Run<operand_count>;

// As many vectors as stay in registers on every instruction set.
constexpr int group_vectors = 8;
constexpr int group_size = group_vectors * lanes;

// Runs are short, so that the processor reads the next while it is still writing the last.
constexpr int usual_run = 256;

// Whole blocks, and enough of them that their segments fill a vector.
int64_t longest_run(const Problem& problem) {
  return int64_t{problem.block} *
         std::max({usual_run / problem.block, lanes / problem.segment(), 1});
}

// The stages from `distance` up to half the segment, as far as they lie within these vectors.
template <int distance = 1, size_t count>
TREADLE_INLINE void transform(std::array<Vec, count>& vectors, int segment) {
  if constexpr (distance < count * lanes) {
    if (distance >= segment) return;
    if constexpr (distance < lanes) {
      const Vec sign = (cpu::lane_indices() & distance) == 0 ? cpu::splat(1) : cpu::splat(-1);
      cpu::unroll<count>([&](auto at) TREADLE_INLINE_LAMBDA {
        vectors[at] = cpu::fma(sign, vectors[at], cpu::swap_lanes<distance>(vectors[at]));
      });
    } else {
      butterflies<distance / lanes>(vectors);
    }
    transform<2 * distance>(vectors, segment);
  }
}

// In which order the buffer holds each two vectors' elements. Unzipping only renames the bits of an
// index within a segment, and H treats them all alike.
enum class Order : uint8_t { natural, unzipped };

// One prefetch for each cache line of a group.
template <class Element>
TREADLE_INLINE void prefetch_group(const Element* first) {
  constexpr int line = cpu::cache_line_bytes / sizeof(Element);
  cpu::unroll<group_size / line>(
      [&](auto at) TREADLE_INLINE_LAMBDA { cpu::prefetch_ahead(first + at * line); });
}

// Reads whole groups, scales them, and does the stages within each. `pre` may be null.
template <Order order = Order::natural, class Element>
void start_groups(const Element* x, const float* pre, int64_t count, const Problem& problem,
                  float* buffer, Lookahead& lookahead) {
  const float before = problem.scaling.before;
  const int segment = problem.segment();
  for (int64_t first = 0; first < count; first += group_size) {
    lookahead.advance(group_size);
    prefetch_group(x + first);
    std::array<Vec, group_vectors> vectors;  // NOLINT(*-member-init): all are loaded next
    cpu::unroll<group_vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
      if constexpr (order == Order::natural) {
        vectors[at] = cpu::load(x + first + at * lanes) * before;
      } else {
        vectors[at] = cpu::load_unzipped(x + first + at / 2 * 2 * lanes)[at % 2] * before;
      }
    });
    if (pre != nullptr) {
      cpu::unroll<group_vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
        vectors[at] *= cpu::load(pre + first + at * lanes);
      });
    }
    const auto transform_and_store = [&](int size) TREADLE_INLINE_LAMBDA {
      transform(vectors, size);
      cpu::unroll<group_vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
        cpu::store(buffer + first + at * lanes, vectors[at]);
      });
    };
    // A constant size spares the usual case the chain's exits.
    segment >= group_size ? transform_and_store(group_size) : transform_and_store(segment);
  }
}

// The stages that join `radix` neighbouring transforms of `size` elements into one.
template <int radix>
void join(float* buffer, int64_t count, int64_t size, Lookahead& lookahead) {
  for (float* first = buffer; first < buffer + count; first += radix * size) {
    for (float* column = first; column < first + size; column += lanes) {
      lookahead.advance(int64_t{radix} * lanes);
      std::array<Vec, radix> vectors;  // NOLINT(*-member-init): all are loaded next
      cpu::unroll<radix>(
          [&](auto at) TREADLE_INLINE_LAMBDA { vectors[at] = cpu::load(column + at * size); });
      transform<lanes>(vectors, radix * lanes);
      cpu::unroll<radix>(
          [&](auto at) TREADLE_INLINE_LAMBDA { cpu::store(column + at * size, vectors[at]); });
    }
  }
}

void join_groups(float* buffer, int64_t count, int segment, Lookahead& lookahead) {
  int size = group_size;
  for (; 8 * size <= segment; size *= 8) join<8>(buffer, count, size, lookahead);
  if (4 * size == segment) join<4>(buffer, count, size, lookahead);
  if (2 * size == segment) join<2>(buffer, count, size, lookahead);
}

// Over a run, the first and the last included.
int count_passes(const Problem& problem) {
  int passes = problem.base.is_trivial() ? 2 : 3;
  for (int size = group_size; size < problem.segment(); size *= 8) ++passes;
  return passes;
}

// Scales whole vectors and writes them. `post` may be null.
template <Order order = Order::natural, class Element>
void finish(const float* buffer, const float* post, int64_t count, float after, Element* out,
            Lookahead& lookahead) {
  const auto write = [=](int64_t at) TREADLE_INLINE_LAMBDA {
    Vec v = cpu::load(buffer + at);
    if (post != nullptr) v *= cpu::load(post + at);
    cpu::store(out + at, v * after);
  };
  int64_t first = 0;
  for (; first + group_size <= count; first += group_size) {
    lookahead.advance(group_size);
    prefetch_group(out + first);
    cpu::unroll<group_vectors>([&](auto vector) TREADLE_INLINE_LAMBDA {
      const int64_t at = first + vector * lanes;
      if constexpr (order == Order::natural) {
        write(at);
      } else if (vector % 2 == 0) {
        cpu::store_zipped(out + at, cpu::load(buffer + at) * after,
                          cpu::load(buffer + at + lanes) * after);
      }
    });
  }
  for (; first < count; first += lanes) write(first);
}

// Magnitudes are ordered as their bits are, with NaN last.
float largest_magnitude(const float* sums, int64_t count) {
  int32_t largest = 0;
  for (int64_t at = 0; at < count; ++at) {
    largest = std::max(largest, std::bit_cast<int32_t>(sums[at]) & 0x7fffffff);
  }
  return std::bit_cast<float>(largest);
}

// Writes one block's codes, and returns its scale. The compiler vectorises the dense loops.
float quantize(const float* sums, const Problem& problem, uint8_t* codes, int64_t stride) {
  const int64_t count = problem.block;
  const Quantizer quantizer(problem.out_dtype, largest_magnitude(sums, count),
                            problem.scaling.after);
  const auto write = [=, factor = quantizer.factor()](const auto& encode) {
    if (stride == 1) {
      for (int64_t at = 0; at < count; ++at) codes[at] = encode(sums[at] * factor);
    } else {
      for (int64_t at = 0; at < count; ++at) codes[at * stride] = encode(sums[at] * factor);
    }
  };
  if (problem.out_dtype == DType::int8) {
    write([](float code) { return std::bit_cast<uint32_t>(code + integer_shifter); });
  } else {
    write([](float code) { return nearest_e4m3(code); });
  }
  return quantizer.scale();
}

void quantize_run(const float* sums, const Problem& problem, const Part& part, const Run& run) {
  const int64_t stride = part.loops.column_stride(out_operand);
  auto* codes = reinterpret_cast<uint8_t*>(part.out) + run.offsets[out_operand];
  int64_t scale = run.offsets[scales_operand] / problem.block;
  for (int64_t first = 0; first < run.count; first += problem.block) {
    part.scales[scale] = quantize(sums + first, problem, codes + first * stride, stride);
    scale += part.loops.column_stride(scales_operand);
  }
}

// Long segments lie a cache line apart in the buffer, or a column of them would crowd a few sets of
// the cache. A run is then one block.
int64_t gap_between_segments(const Problem& problem) {
  const bool crowds = problem.base.order > 1 && problem.segment() >= usual_run;
  return crowds && !problem.is_quantized() ? cpu::cache_line_bytes / sizeof(float) : 0;
}

// `pre` or `post` as dense floats, for one run at a time.
class FactorReader {
 public:
  FactorReader(const Factors& factors, int64_t capacity)
      : floats_(factors.present ? capacity : 0), factors_(factors) {
    if (factors.present) std::fill_n(floats_.data(), capacity, 0.0F);
  }

  // Null if there are no factors. Readable up to the end of the run's last group.
  const float* read(const Run& run) {
    if (!factors_.present) return nullptr;
    if (run.column != held_.column || run.count > held_.count) {
      const std::byte* first =
          factors_.data + run.column * factors_.stride * size_of(factors_.dtype);
      cpu::read_floats(factors_.dtype, first, factors_.stride, run.count, floats_.data());
      held_ = run;
    }
    return floats_.data();
  }

 private:
  cpu::Scratch<float> floats_;
  Factors factors_;
  Run held_;
};

template <class Element, Order order>
void transform_elements(const Problem& problem, const Part& part, int64_t begin, int64_t end) {
  const int64_t x_stride = part.loops.column_stride(x_operand);
  const int64_t out_stride = part.loops.column_stride(out_operand);
  const int64_t longest = longest_run(problem);
  const int64_t capacity = round_up(longest, group_size);
  FactorReader pre(part.pre, capacity);
  FactorReader post(part.post, capacity);
  const Mixer mixer(problem);
  const int64_t gap = gap_between_segments(problem);
  const cpu::Scratch<float> buffer(capacity + problem.base.order * gap);

  // `prefetch_group` alone reaches beyond a shorter run.
  const bool looks_ahead = x_stride == 1 && out_stride == 1 && !problem.is_quantized() &&
                           longest * sizeof(Element) > 2048;
  const int passes = looks_ahead ? count_passes(problem) : 0;

  cpu::for_each_run(part.loops, begin, end, longest, [&](const Run& run) {
    const auto* x = reinterpret_cast<const Element*>(part.x) + run.offsets[x_operand];
    std::byte* out = part.out + run.offsets[out_operand] * size_of(problem.out_dtype);
    const int64_t bytes = run.count * sizeof(Element);
    Lookahead lookahead(out + bytes, x + run.count, bytes, run.count * passes);

    // Calls `visit(first element, its place in the buffer, its factors)` for each piece between
    // gaps.
    const int64_t count = gap > 0 ? problem.segment() : run.count;
    const auto for_each_piece = [&](const float* factors, const auto& visit) {
      float* piece = buffer.data();
      for (int64_t first = 0; first < run.count; first += count, piece += count + gap) {
        visit(first, piece, factors != nullptr ? factors + first : nullptr);
      }
    };

    for_each_piece(pre.read(run), [&](int64_t first, float* piece, const float* factors) {
      const int64_t padded = round_up(count, group_size);
      if (x_stride == 1 && count == padded) {
        start_groups<order>(x + first, factors, padded, problem, piece, lookahead);
      } else {
        std::fill(piece + padded - group_size, piece + padded, 0.0F);
        cpu::read_floats(problem.dtype, x + first * x_stride, x_stride, count, piece);
        start_groups(piece, factors, padded, problem, piece, lookahead);
      }
      join_groups(piece, count, problem.segment(), lookahead);
    });
    mixer.mix(buffer.data(), run.count, gap, lookahead);

    if (problem.is_quantized()) return quantize_run(buffer.data(), problem, part, run);
    for_each_piece(post.read(run), [&](int64_t first, float* piece, const float* factors) {
      auto* results = reinterpret_cast<Element*>(out) + first * out_stride;
      if (out_stride == 1 && count % lanes == 0) {
        finish<order>(piece, factors, count, problem.scaling.after, results, lookahead);
      } else {
        finish(piece, factors, count, problem.scaling.after, piece, lookahead);
        cpu::write_floats(problem.dtype, results, out_stride, count, piece);
      }
    });
  });
}

// Whether every run is whole groups of bfloat16, which nothing else reads or writes in their order.
bool may_unzip(const Problem& problem, const Part& part) {
  return problem.out_dtype == DType::bfloat16 && problem.segment() >= group_size &&
         !part.pre.present && !part.post.present && part.loops.column_stride(x_operand) == 1 &&
         part.loops.column_stride(out_operand) == 1;
}

void run(const Problem& problem, const Launch& launch) {
  for (const Part& part : problem.parts) {
    if (part.loops.elements() == 0) continue;
    const auto transform_share = [&](int64_t begin, int64_t end) {
      if (may_unzip(problem, part)) {
        return transform_elements<cpu::BFloat16, Order::unzipped>(problem, part, begin, end);
      }
      cpu::with_element(problem.dtype, [&]<class Element>(Element) {
        transform_elements<Element, Order::natural>(problem, part, begin, end);
      });
    };
    cpu::share_elements(launch.device(), part.loops.elements(), longest_run(problem),
                        transform_share);
  }
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::hadamard::TREADLE_ISA
