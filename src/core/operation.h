// The three C entry points that every operation has, written once.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel.h"
#include "core/tensor.h"
#include "core/versioned.h"

namespace treadle {

// `Problem` is what kernels see of a valid call; its `empty()` says that nothing is to be written.
template <class Args, class Problem>
struct Operation {
  const char* name;
  Args defaults;
  Problem (*validate)(const Args&, const TensorReader&);
  KernelTable<Problem> (*kernels)();

  // Runs the chosen kernel, for an operation whose calls may take several runs. Optional.
  void (*drive)(const Kernel<Problem>&, const Problem&, const Launch&) = nullptr;

  void init(Args* args, size_t struct_size) const noexcept {
    init_struct(args, struct_size, defaults);
  }

  treadle_status plan(const treadle_context* context, const Args* given,
                      treadle_plan* result) const noexcept {
    return guarded(name, [&] {
      require(context != nullptr, "context is null");
      const Device& device = context->device();
      const Args args = read_struct(given, "args", defaults);
      treadle_plan plan = read_struct(result, "plan");
      const Problem problem = validate(args, TensorReader(device, /*planning=*/true));

      // The verdicts go out first, so that they explain a call that no kernel serves.
      plan.verdict_count = plan.workspace_bound = 0;
      for (const Kernel<Problem>* kernel : kernels()) {
        if (plan.verdicts != nullptr && plan.verdict_count < plan.verdict_capacity) {
          plan.verdicts[plan.verdict_count] = {kernel->name, kernel->refusal(problem, device)};
        }
        ++plan.verdict_count;
        if (device.refuse(kernel->target) != nullptr) continue;
        plan.workspace_bound =
            std::max(plan.workspace_bound, kernel->workspace_bytes(problem, device));
      }
      write_struct(result, plan);

      const Kernel<Problem>& kernel = select_kernel(kernels(), problem, device, args.kernel);
      plan.kernel = kernel.name;
      plan.workspace_bytes = kernel.workspace_bytes(problem, device);
      write_struct(result, plan);
    });
  }

  treadle_status run(const treadle_context* context, const Args* given,
                     const treadle_launch* given_launch) const noexcept {
    return guarded(name, [&] {
      require(context != nullptr, "context is null");
      const Device& device = context->device();
      const Args args = read_struct(given, "args", defaults);
      const treadle_launch launch =
          given_launch != nullptr ? read_struct(given_launch, "launch") : treadle_launch{};
      const Problem problem = validate(args, TensorReader(device, /*planning=*/false));
      const Kernel<Problem>& kernel = select_kernel(kernels(), problem, device, args.kernel);
      if (problem.empty()) return;

      const size_t offered = launch.workspace != nullptr ? launch.workspace_bytes : 0;
      if (const size_t needed = kernel.workspace_bytes(problem, device); offered < needed) {
        fail(TREADLE_WORKSPACE_TOO_SMALL, "the workspace has ", offered, " bytes, but kernel ",
             kernel.name, " needs ", needed);
      }
      require(reinterpret_cast<uintptr_t>(launch.workspace) % workspace_alignment == 0,
              "the workspace is not aligned to ", workspace_alignment, " bytes");

      const DeviceScope scope(*context);
      const Launch where{*context, launch.stream, launch.workspace, offered};
      drive != nullptr ? drive(kernel, problem, where) : kernel.run(problem, where);
    });
  }
};

}  // namespace treadle
