// The Hadamard transform on the CPU, a run of whole blocks at a time. The early stages happen in
// registers as the run is read into a float buffer, and the later ones in that buffer.
#include <algorithm>
#include <array>

#include "core/butterfly.h"
#include "cpu/runs.h"
#include "cpu/simd.h"
#include "hadamard/kernels.h"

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

struct alignas(Vec) Buffer : std::array<float, max_block> {};

// The stages from `distance` up to half the block, as far as they lie within these vectors.
template <int distance = 1, size_t count>
TREADLE_INLINE void transform(std::array<Vec, count>& vectors, int block) {
  if constexpr (distance < count * lanes) {
    if (distance >= block) return;
    if constexpr (distance < lanes) {
      const Vec sign = (cpu::lane_indices() & distance) == 0 ? cpu::splat(1) : cpu::splat(-1);
      cpu::unroll<count>([&](auto at) TREADLE_INLINE_LAMBDA {
        vectors[at] = cpu::fma(sign, vectors[at], cpu::swap_lanes<distance>(vectors[at]));
      });
    } else {
      butterflies<distance / lanes>(vectors);
    }
    transform<2 * distance>(vectors, block);
  }
}

// Reads whole groups, scales them, and does the stages within each. `pre` may be null.
template <class Element>
void start_groups(const Element* x, const float* pre, int64_t count, const Problem& problem,
                  float* buffer) {
  const float before = problem.scaling.before;
  const int block = problem.block;
  for (int64_t first = 0; first < count; first += group_size) {
    std::array<Vec, group_vectors> vectors;  // NOLINT(*-member-init): all are loaded next
    cpu::unroll<group_vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
      cpu::prefetch_ahead(x + first + at * lanes);
      vectors[at] = cpu::load(x + first + at * lanes) * before;
    });
    if (pre != nullptr) {
      cpu::unroll<group_vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
        vectors[at] *= cpu::load(pre + first + at * lanes);
      });
    }
    transform(vectors, block);
    cpu::unroll<group_vectors>([&](auto at) TREADLE_INLINE_LAMBDA {
      cpu::store(buffer + first + at * lanes, vectors[at]);
    });
  }
}

// The stages that join `radix` neighbouring transforms of `size` elements into one.
template <int radix>
void join(float* buffer, int64_t count, int64_t size) {
  for (float* first = buffer; first < buffer + count; first += radix * size) {
    for (float* column = first; column < first + size; column += lanes) {
      std::array<Vec, radix> vectors;  // NOLINT(*-member-init): all are loaded next
      cpu::unroll<radix>(
          [&](auto at) TREADLE_INLINE_LAMBDA { vectors[at] = cpu::load(column + at * size); });
      transform<lanes>(vectors, radix * lanes);
      cpu::unroll<radix>(
          [&](auto at) TREADLE_INLINE_LAMBDA { cpu::store(column + at * size, vectors[at]); });
    }
  }
}

void join_groups(float* buffer, int64_t count, int block) {
  int size = group_size;
  for (; 8 * size <= block; size *= 8) join<8>(buffer, count, size);
  if (4 * size == block) join<4>(buffer, count, size);
  if (2 * size == block) join<2>(buffer, count, size);
}

// Scales whole vectors and writes them. `post` may be null.
template <class Element>
void finish(const float* buffer, const float* post, int64_t count, float after, Element* out) {
  for (int64_t at = 0; at < count; at += lanes) {
    Vec v = cpu::load(buffer + at);
    if (post != nullptr) v *= cpu::load(post + at);
    cpu::prefetch_ahead(out + at);
    cpu::store(out + at, v * after);
  }
}

// `pre` or `post` as dense floats, for one run at a time.
class FactorReader {
 public:
  explicit FactorReader(const Factors& factors) : factors_(factors) {}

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
  Buffer floats_{};
  Factors factors_;
  Run held_;
};

template <class Element>
void transform_elements(const Problem& problem, const Part& part, int64_t begin, int64_t end) {
  const int64_t x_stride = part.loops.column_stride(x_operand);
  const int64_t out_stride = part.loops.column_stride(out_operand);
  FactorReader pre(part.pre);
  FactorReader post(part.post);
  Buffer storage{};
  float* buffer = storage.data();

  const int longest = std::max(problem.block, usual_run);
  cpu::for_each_run(part.loops, begin, end, longest, [&](const Run& run) {
    const auto* x = reinterpret_cast<const Element*>(part.x) + run.offsets[x_operand];
    auto* out = reinterpret_cast<Element*>(part.out) + run.offsets[out_operand];
    const int64_t padded = round_up(run.count, group_size);

    if (x_stride == 1 && run.count == padded) {
      start_groups(x, pre.read(run), padded, problem, buffer);
    } else {
      std::fill(buffer + padded - group_size, buffer + padded, 0.0F);
      cpu::read_floats(problem.dtype, x, x_stride, run.count, buffer);
      start_groups(buffer, pre.read(run), padded, problem, buffer);
    }

    join_groups(buffer, run.count, problem.block);

    if (out_stride == 1 && run.count % lanes == 0) {
      finish(buffer, post.read(run), run.count, problem.scaling.after, out);
    } else {
      finish(buffer, post.read(run), run.count, problem.scaling.after, buffer);
      cpu::write_floats(problem.dtype, out, out_stride, run.count, buffer);
    }
  });
}

void run(const Problem& problem, const Launch& launch) {
  for (const Part& part : problem.parts) {
    if (part.loops.elements() == 0) continue;
    const auto transform_share = [&](int64_t begin, int64_t end) {
      cpu::with_element(problem.dtype, [&]<class Element>(Element) {
        transform_elements<Element>(problem, part, begin, end);
      });
    };
    cpu::share_elements(launch.device(), part.loops.elements(), max_block, transform_share);
  }
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::hadamard::TREADLE_ISA
