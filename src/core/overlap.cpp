#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/error.h"

namespace treadle {
namespace {

// Decides whether sum(step[i] * count[i]) can equal a total, with each count in [0, most[i]].
class BoundedSum {
 public:
  void add_term(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    reach_ += step * most;
    for (Term& term : terms()) {
      if (term.step == step) {
        term.most += most;
        return;
      }
    }
    terms_.at(term_count_++) = {step, most};
  }

  int64_t reach() const { return reach_; }

  bool can_equal(int64_t total) {
    if (total < 0 || total > reach_) return false;
    std::ranges::sort(terms(), std::greater{}, &Term::step);
    return search(terms(), reach_, total);
  }

 private:
  struct Term {
    int64_t step;
    int64_t most;
  };

  std::span<Term> terms() { return {terms_.data(), term_count_}; }

  // Largest step first: in any ordinary layout the smaller ones then leave one or two candidates.
  bool search(std::span<const Term> terms, int64_t reach, int64_t total) {  // NOLINT(*-recursion)
    if (total == 0) return true;
    int64_t divisor = 0;
    for (const Term& term : terms) divisor = std::gcd(divisor, term.step);
    if (divisor == 0 || total % divisor != 0) return false;

    const auto [step, most] = terms.front();
    const int64_t rest = reach - step * most;
    const int64_t fewest = total > rest ? (total - rest - 1) / step + 1 : 0;
    for (int64_t count = std::min(most, total / step); count >= fewest; --count) {
      if (--budget_ < 0 || search(terms.subspan(1), rest, total - step * count)) return true;
    }
    return false;
  }

  std::array<Term, 2 * max_rank + 1> terms_{};
  size_t term_count_ = 0;
  int64_t reach_ = 0;
  int budget_ = 1 << 20;
};

// The addresses of a view's lowest and highest byte.
struct Extent {
  uintptr_t lowest;
  uintptr_t highest;
};

Extent extent_of(const Tensor& tensor) {
  const auto start = reinterpret_cast<uintptr_t>(tensor.data);
  Extent extent{start, start + size_of(tensor.dtype) - 1};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t span = tensor.stride[axis] * (tensor.shape[axis] - 1) * size_of(tensor.dtype);
    (span < 0 ? extent.lowest : extent.highest) += static_cast<uintptr_t>(span);
  }
  return extent;
}

// True if each axis steps over all the axes with smaller strides, as in nearly every real output.
bool has_nested_axes(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] <= 1) continue;
    int64_t inner_reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other == axis || std::abs(tensor.stride[other]) > std::abs(tensor.stride[axis])) continue;
      inner_reach += std::abs(tensor.stride[other]) * (tensor.shape[other] - 1);
    }
    if (inner_reach >= std::abs(tensor.stride[axis])) return false;
  }
  return true;
}

}  // namespace

bool overlaps(const Tensor& first, const Tensor& second) {
  if (first.elements() == 0 || second.elements() == 0) return false;
  const Extent up = extent_of(first);
  const Extent down = extent_of(second);
  if (up.highest < down.lowest || down.highest < up.lowest) return false;

  // They share a byte if steps up from the first's lowest meet steps down from the second's
  // highest.
  BoundedSum steps;
  for (const Tensor* tensor : {&first, &second}) {
    const int element_bytes = size_of(tensor->dtype);
    steps.add_term(1, element_bytes - 1);
    for (int axis = 0; axis < tensor->rank; ++axis) {
      steps.add_term(std::abs(tensor->stride[axis]) * element_bytes, tensor->shape[axis] - 1);
    }
  }
  return steps.can_equal(static_cast<int64_t>(down.highest - up.lowest));
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.elements() == 0 || has_nested_axes(tensor)) return false;

  // Two indices that meet first differ on some axis: by at least 1 there, and by any amount of
  // either sign on the later axes.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] <= 1) continue;
    BoundedSum steps;
    for (int later = axis + 1; later < tensor.rank; ++later) {
      steps.add_term(std::abs(tensor.stride[later]), 2 * (tensor.shape[later] - 1));
    }
    const int64_t total = steps.reach() / 2 - std::abs(tensor.stride[axis]);
    steps.add_term(std::abs(tensor.stride[axis]), tensor.shape[axis] - 2);
    if (steps.can_equal(total)) return true;
  }
  return false;
}

bool is_same_view(const Tensor& first, const Tensor& second) {
  return first.data == second.data && first.dtype == second.dtype && first.rank == second.rank &&
         first.shape == second.shape && first.stride == second.stride;
}

void require_no_overlap(const Tensor& output, std::initializer_list<const Tensor*> others) {
  if (!output) return;
  require(!overlaps_itself(output), output.name, " overlaps itself: its shape is ", output.sizes(),
          " and its strides are ", std::span(output.stride).first(output.rank));
  for (const Tensor* other : others) {
    if (!*other || !overlaps(output, *other)) continue;
    fail(TREADLE_INVALID_VALUE, output.name, " overlaps ", other->name, ": their shapes are ",
         output.sizes(), " and ", other->sizes(), ", and they start ",
         std::abs(output.data - other->data), " bytes apart");
  }
}

}  // namespace treadle
