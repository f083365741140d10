// Runs the kernel that docs/adding-a-kernel.md adds.
#include <gtest/gtest.h>

#include <vector>

#include "glu/kernels.h"

namespace treadle::glu {

TREADLE_DECLARE_CPU_ROW(baseline, dense)

namespace {

TEST(DocumentedKernel, GatesDenseRowsAndRefusesOthers) {
  const std::vector<float> gates{-1, 2, 3, -4, 5, 6, 7};
  const std::vector<float> values(gates.size(), 10);
  std::vector<float> out(gates.size() + 1, -1);
  Problem problem{.gating = {.activation = Activation::relu},
                  .out = reinterpret_cast<std::byte*>(out.data()),
                  .gate = reinterpret_cast<const std::byte*>(gates.data()),
                  .value = reinterpret_cast<const std::byte*>(values.data())};
  problem.loops.loop[0] = {.size = std::ssize(gates), .stride = {1, 1, 1}};
  const treadle_context context(Device{});

  ASSERT_EQ(baseline::dense.refusal(problem, context.device()), nullptr);
  baseline::dense.run(problem, {context});
  EXPECT_EQ(out, (std::vector<float>{0, 20, 30, 0, 50, 60, 70, -1}));

  problem.loops.loop[0].stride[value_operand] = 2;
  EXPECT_STREQ(baseline::dense.refusal(problem, context.device()), "needs dense rows");
}

}  // namespace
}  // namespace treadle::glu
