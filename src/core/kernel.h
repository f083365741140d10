// An operation's kernels form one constant table, best first. It drives dispatch, forcing a kernel
// by name, `explain`, the tests and the benchmarks.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "core/context.h"
#include "core/device.h"
#include "core/error.h"

namespace treadle {

template <class Problem>
struct Kernel {
  const char* name = nullptr;
  Target target = Target::baseline;

  // Why it cannot serve the problem, as a literal, or null if it can. Optional.
  const char* (*refuse)(const Problem&, const Device&) = nullptr;

  // False where a later kernel is faster. It then runs only if forced, or if none other can.
  // Optional.
  bool (*suits)(const Problem&, const Device&) = nullptr;

  // Bytes of workspace, which must not shrink when a size grows. Optional.
  size_t (*workspace)(const Problem&, const Device&) = nullptr;

  // Loads its code onto the current device, when a context is created. Optional.
  void (*prepare)() = nullptr;

  // Never called with an empty problem.
  void (*run)(const Problem&, const Launch&) = nullptr;

  const char* refusal(const Problem& problem, const Device& device) const {
    if (const char* reason = device.refuse(target)) return reason;
    return refuse != nullptr ? refuse(problem, device) : nullptr;
  }

  size_t workspace_bytes(const Problem& problem, const Device& device) const {
    return workspace != nullptr && !problem.empty() ? workspace(problem, device) : 0;
  }
};

template <class Problem>
using KernelTable = std::span<const Kernel<Problem>* const>;

template <class Problem>
const Kernel<Problem>& find_kernel(KernelTable<Problem> table, std::string_view name) {
  std::string known;
  for (const Kernel<Problem>* kernel : table) {
    if (kernel->name == name) return *kernel;
    known += known.empty() ? "" : ", ";
    known += kernel->name;
  }
  fail(TREADLE_INVALID_VALUE, "there is no kernel named '", name, "'; this build has ", known);
}

// The kernel named `forced`, or if that is null the first that accepts and suits the problem.
template <class Problem>
const Kernel<Problem>& select_kernel(KernelTable<Problem> table, const Problem& problem,
                                     const Device& device, const char* forced) {
  if (forced != nullptr) {
    const Kernel<Problem>& kernel = find_kernel(table, forced);
    const char* reason = kernel.refusal(problem, device);
    if (reason != nullptr) fail(TREADLE_UNSUPPORTED, "kernel ", forced, " ", reason);
    return kernel;
  }
  const Kernel<Problem>* passed_over = nullptr;
  for (const Kernel<Problem>* kernel : table) {
    if (kernel->refusal(problem, device) != nullptr) continue;
    if (kernel->suits == nullptr || kernel->suits(problem, device)) return *kernel;
    if (passed_over == nullptr) passed_over = kernel;
  }
  if (passed_over != nullptr) return *passed_over;
  std::string reasons;
  for (const Kernel<Problem>* kernel : table) {
    if (device.refuse(kernel->target) != nullptr) continue;
    reasons += std::string("; ") + kernel->name + " " + kernel->refusal(problem, device);
  }
  fail(TREADLE_UNSUPPORTED, "no kernel on ", device.id, " serves this call", reasons);
}

}  // namespace treadle
