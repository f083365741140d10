// The GPU rows that work in steps choose each step's kernel by device, so here the CPU runs them.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "cpu/device.h"
#include "cpu/element.h"
#include "matmul/cuda/staged_plan.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

void write_float(std::byte* data, DType dtype, int64_t index, float value) {
  cpu::with_element(dtype, [&]<class Element>(Element) {
    reinterpret_cast<Element*>(data)[index] = cpu::from_float<Element>(value);
  });
}

// As much as `Activations` needs to be compiled for a float.
struct Math {
  using Value = float;
  static float fma(float x, float y, float c) { return std::fma(x, y, c); }
  static float abs(float x) { return std::abs(x); }
  static float exp2(float x) { return std::exp2(x); }
  static float inverse(float x) { return 1 / x; }
};

void run_pass(const Pass& pass) {
  for (int64_t element = 0; element < pass.loops.elements(); ++element) {
    std::array<int64_t, Pass::operand_count> at{};
    int64_t rest = element;
    for (int level = 0; level < pass.loops.depth; ++level) {
      const auto& [size, stride] = pass.loops.loop[level];
      for (size_t operand = 0; operand < at.size(); ++operand)
        at[operand] += rest % size * stride[operand];
      rest /= size;
    }
    const Matrix& bias = pass.epilogue.bias;
    float value[] = {read_float(pass.source, pass.source_dtype, at[Pass::source_operand])};
    pass.epilogue.finish<Math>(
        value, [&](int) { return read_float(bias.data, bias.dtype, at[Pass::bias_operand]); },
        [](int) { return 1.0F; },
        [&](int) { return read_float(pass.target, pass.target_dtype, at[Pass::target_operand]); });
    write_float(pass.target, pass.target_dtype, at[Pass::target_operand], value[0]);
  }
}

// Small integers, whose sums are exact in every dtype and order, so results can be compared as
// bytes.
class MatmulSteps : public testing::Test {
 protected:
  static constexpr int elements = 2048;
  using Bytes = std::vector<std::byte>;

  int pick(int count) { return static_cast<int>(random_() % count); }

  // Dense by rows or by columns, perhaps with gaps.
  Matrix matrix(Bytes& memory, DType dtype, int64_t rows, int64_t columns) {
    memory.resize(elements * sizeof(float));
    for (int i = 0; i < elements; ++i)
      write_float(memory.data(), dtype, i, static_cast<float>(pick(5) - 2));
    if (pick(3) == 0) return {memory.data(), dtype, 1, rows + pick(2)};
    return {memory.data(), dtype, columns + pick(2), 1};
  }

  Problem problem(DType a, DType b, DType out) {
    const int64_t rows = 1 + pick(9), columns = 1 + pick(11), depth = pick(10);
    return {{.rows = rows,
             .columns = columns,
             .depth = depth,
             .a = matrix(a_, a, rows, depth),
             .b = matrix(b_, b, depth, columns),
             .out = matrix(out_, out, rows, columns)}};
  }

  // Runs `steps(launch)` in a workspace of NaN, and compares with the table's last kernel.
  template <class Steps>
  void check(const Problem& problem, size_t workspace_bytes, const Steps& steps) {
    const Bytes before = out_;
    kernels().back()->run(problem, {context_, nullptr, nullptr, 0});
    const Bytes expected = out_;
    std::ranges::copy(before, out_.begin());

    constexpr std::byte nan{0xff};
    Bytes workspace(2 * workspace_bytes, nan);
    steps(Launch{context_, nullptr, workspace.data(), workspace_bytes});
    EXPECT_TRUE(out_ == expected);
    EXPECT_TRUE(std::ranges::all_of(std::span(workspace).last(workspace_bytes),
                                    [](std::byte b) { return b == nan; }));
  }

  treadle_context context_{cpu::describe_device(1)};
  std::mt19937 random_{1};
  Bytes a_, b_, out_, other_;
};

TEST_F(MatmulSteps, StagingKeepsEveryResult) {
  int conversions = 0, finishes = 0;
  for (int trial = 0; trial < 1000 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const int wide = pick(3);
    const auto dtype = [](bool is_wide) { return is_wide ? DType::float32 : DType::float16; };
    Problem given = problem(dtype(wide == 0), dtype(wide == 1), dtype(pick(2) == 0));
    Product& product = given.first;
    if (product.is_mixed() && pick(2) == 0) product.precision = Precision::narrow;
    product.epilogue = {
        .alpha = static_cast<float>(1 + pick(2)),
        .beta = static_cast<float>(pick(3)),
        .bias = {matrix(other_, DType::float32, 1, 1).data, DType::float32, 0, 1 + pick(2)},
        .has_bias = pick(2) == 0,
        .has_activation = pick(2) == 0,
        .gating = {Activation::relu}};
    given.batch.push_runs(1 + pick(2), 1 + pick(2), {600, 610, 620});
    given.batch.push_runs(1 + 3 * pick(2), 1 + pick(2), {128, 130, 132});

    const Device gpu{.id = {TREADLE_CUDA, 0}, .has_cublaslt = pick(4) != 0};
    const StagedPlan sizes(given, gpu);
    if (sizes.refusal != nullptr) continue;
    conversions += sizes.conversion ? 1 : 0;
    finishes += sizes.finish ? 1 : 0;
    EXPECT_FALSE(sizes.inner.first.is_mixed());
    check(given, sizes.arena.bytes(), [&](const Launch& launch) {
      const StagedPlan plan(given, gpu, launch.workspace);
      if (plan.conversion) run_pass(*plan.conversion);
      multiply(plan.inner, plan.arena.rest_of(launch));
      if (plan.finish) run_pass(*plan.finish);
    });
  }
  EXPECT_GT(std::min(conversions, finishes), 300);
}

TEST_F(MatmulSteps, TwoStepsKeepEveryResult) {
  for (int trial = 0; trial < 1000 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    Problem given =
        problem(DType::float16, DType::float16, pick(2) == 0 ? DType::float16 : DType::float32);
    Product& product = given.first;
    product.is_gated = true;
    product.epilogue = {.has_activation = true, .gating = {Activation::relu}};
    const int64_t step = product.b.column_stride;
    switch (pick(3)) {
      case 0: product.up = matrix(other_, DType::float16, product.depth, product.columns); break;
      case 1: product.up = product.b.shifted(product.columns * step); break;
      default: product.b.column_stride *= 2; product.up = product.b.shifted(step);
    }
    if (pick(2) == 0) std::swap(product.b, product.up);
    given.batch.push({1 + pick(2), {.a = 600, .out = 620}});
    given.batch.push({1 + pick(3), {.a = 128, .out = 132}});

    check(given, cuda_two_step.workspace_bytes(given, context_.device()),
          [&](const Launch& launch) { cuda_two_step.run(given, launch); });
  }
}

}  // namespace
}  // namespace treadle::matmul
