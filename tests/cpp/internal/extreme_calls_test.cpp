// Calls at the edges of what the C ABI takes. Those on a GPU are only planned, which needs none.
#include <gmock/gmock.h>

#include <deque>
#include <string>
#include <vector>

#include "core/context.h"
#include "core/error.h"
#include "cpu/device.h"
#include "treadle/treadle.h"

namespace treadle {
namespace {

using testing::HasSubstr;

constexpr treadle_dtype float16{TREADLE_FLOAT, 16, 1};

constexpr int64_t power(int exponent) { return int64_t{1} << exponent; }

class ExtremeCalls : public testing::Test {
 protected:
  explicit ExtremeCalls(const Device& device = cpu::describe_device(1)) : context(device) {}

  // Dense, and without data.
  const treadle_tensor* tensor(std::vector<int64_t> sizes, treadle_dtype dtype = float16) {
    const std::vector<int64_t>& shape = shapes_.emplace_back(std::move(sizes));
    const auto rank = static_cast<int32_t>(shape.size());
    return &tensors_.emplace_back(
        treadle_tensor{nullptr, context.device().id, rank, dtype, shape.data()});
  }

  template <class Args>
  static Args defaults(void (*init)(Args*, size_t)) {
    Args args;
    init(&args, sizeof args);
    return args;
  }

  // The error, or "" if there is a plan.
  template <class Args>
  std::string refusal(treadle_status (*planner)(treadle_context*, const Args*, treadle_plan*),
                      const Args& args) {
    return planner(&context, &args, &plan) == TREADLE_OK ? "" : last_error();
  }

  treadle_context context;
  treadle_plan plan{.struct_size = sizeof plan};

 private:
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<treadle_tensor> tensors_;
};

// Such a call has no memory, so nothing bounds a loop over its other axes.
TEST_F(ExtremeCalls, ThatAreEmptyReturnAtOnce) {
  auto probs = defaults(treadle_attention_probs_args_init);
  probs.q = probs.k = tensor({power(29), 0, 1, 8});
  probs.out = tensor({power(29), 1, 0, 0});
  for (int repeat = 0; repeat < 2000; ++repeat) {  // hours, if each walked its batch
    ASSERT_EQ(treadle_attention_probs(&context, &probs, nullptr), TREADLE_OK) << last_error();
  }
}

#ifdef TREADLE_WITH_CUDA

constexpr treadle_dtype float32{TREADLE_FLOAT, 32, 1};

class ExtremeCallsOnHopper : public ExtremeCalls {
 protected:
  ExtremeCallsOnHopper()
      : ExtremeCalls({.id = {TREADLE_CUDA, 0},
                      .compute_capability = 90,
                      .code_version = 90,
                      .multiprocessors = 132,
                      .shared_bytes_per_sm = 228 << 10}) {}
};

TEST_F(ExtremeCallsOnHopper, PlanTheGradientOfASinkThatNoHeadUses) {
  auto forward = defaults(treadle_attention_args_init);
  auto args = defaults(treadle_attention_backward_args_init);
  args.forward = &forward;
  forward.q = forward.k = forward.v = forward.out = tensor({1, 4, 0, 64});
  args.d_out = args.dq = args.dk = args.dv = forward.q;
  forward.lse = tensor({1, 0, 4}, float32);
  forward.sinks = args.d_sinks = tensor({1}, float32);
  EXPECT_EQ(refusal(treadle_attention_backward_plan, args), "");
}

TEST_F(ExtremeCallsOnHopper, AppendFewerThan2To31TokensToAsManySlots) {
  const auto append = [&](int64_t tokens, int64_t slots, int64_t channels) {
    auto args = defaults(treadle_cache_append_args_init);
    args.k = args.v = tensor({tokens, 1, channels});
    args.k_cache = args.v_cache = tensor({slots, 1, 1, channels});
    args.slots = tensor({tokens}, {TREADLE_INT, 64, 1});
    return refusal(treadle_cache_append_plan, args);
  };
  EXPECT_EQ(append(power(31) - 1, power(31) - 1, 8), "");
  EXPECT_THAT(append(power(31), 1, 8), HasSubstr("needs fewer than 2^31 tokens and slots"));
  EXPECT_THAT(append(1, power(31), 8), HasSubstr("needs fewer than 2^31 tokens and slots"));
  EXPECT_EQ(append(1, 1, power(29)), "");
  EXPECT_THAT(append(1, 1, power(29) + 1), HasSubstr("needs at most 2^30 elements in a token"));
}

TEST_F(ExtremeCallsOnHopper, ExpandGgufWeightsInAWorkspaceWhoseSizeDoesNotOverflow) {
  const auto gated_linear = [&](int64_t columns, int64_t depth) {
    const treadle_quantized_weight weight{
        .struct_size = sizeof weight,
        .format = TREADLE_WEIGHT_GGUF,
        .type = TREADLE_GGUF_Q4_0,
        .data = tensor({columns, depth / 32 * 18}, {TREADLE_UINT, 8, 1})};
    auto args = defaults(treadle_gated_linear_args_init);
    args.x = tensor({1, depth}, float32);
    args.quantized_gate = args.quantized_up = &weight;
    args.out = tensor({1, columns}, float32);
    return refusal(treadle_gated_linear_plan, args);
  };
  EXPECT_EQ(gated_linear(power(20), power(30)), "");
  EXPECT_LT(plan.workspace_bound, power(50));
  EXPECT_THAT(gated_linear(1, power(30) + 32), HasSubstr("needs a K of up to 2^30"));
  EXPECT_THAT(gated_linear(power(32), power(30)), HasSubstr("spans 2^50 bytes or more"));
}

#endif

}  // namespace
}  // namespace treadle
