// What treadle.h promises of every call.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>

#include "operations.h"

namespace treadle::testing {
namespace {

using ::testing::HasSubstr;

// Programs are compiled against these. A struct may grow at its end, and nothing else may change.
static_assert(sizeof(treadle_tensor) == 48 && offsetof(treadle_tensor, dtype) == 20);
static_assert(offsetof(treadle_context_options, threads) == 8);
static_assert(offsetof(treadle_device_info, processor_count) == 24);
static_assert(offsetof(treadle_plan, verdict_count) == 48);
static_assert(offsetof(treadle_launch, workspace_bytes) == 24);
static_assert(offsetof(treadle_attention_args, align) == 84);
static_assert(offsetof(treadle_attention_args, out_dtype) == 232);
static_assert(offsetof(treadle_merge_attention_args, lse) == 48);
static_assert(offsetof(treadle_rope_args, interleaved) == 56);
static_assert(offsetof(treadle_cache_append_args, interleaved) == 120);
static_assert(offsetof(treadle_matmul_args, precision) == 68);
static_assert(offsetof(treadle_linear_args, precision) == 48);
static_assert(offsetof(treadle_gated_linear_args, limit) == 64);
static_assert(offsetof(treadle_linear_args, quantized_weight) == 56);
static_assert(offsetof(treadle_gated_linear_args, quantized_up) == 80);
static_assert(offsetof(treadle_quantized_weight, multiplier) == 56);
static_assert(offsetof(treadle_dequantize_args, rotated) == 32);
static_assert(offsetof(treadle_rms_norm_args, weight_offset) == 56);
static_assert(offsetof(treadle_hadamard_args, transpose) == 72);
static_assert(offsetof(treadle_hadamard_pair_args, transpose) == 104);
static_assert(offsetof(treadle_hadamard_quantize_args, block) == 48);
static_assert(offsetof(treadle_glu_args, limit) == 56);
static_assert(offsetof(treadle_gated_args, limit) == 56);
static_assert(offsetof(treadle_merge_attention_backward_args, d_lses) == 48);
static_assert(offsetof(treadle_rope_backward_args, dx) == 32);
static_assert(offsetof(treadle_rms_norm_backward_args, d_weight) == 48);
static_assert(offsetof(treadle_glu_backward_args, dx) == 32);
static_assert(offsetof(treadle_gated_backward_args, d_value) == 40);

void expect_failure(treadle_status got, treadle_status wanted, const std::string& words) {
  EXPECT_EQ(got, wanted) << words;
  EXPECT_THAT(treadle_last_error(), HasSubstr(words));
}

class CApi : public EachOperation {
 protected:
  treadle_status run(const treadle_launch* launch = nullptr) {
    return operation().run(context.get(), &args, launch);
  }

  void expect_success(treadle_status status) {
    EXPECT_EQ(status, TREADLE_OK) << treadle_last_error();
    EXPECT_EQ(output, operation().expected(2));
    std::ranges::fill(output, unwritten);
  }

  void expect_refusal(treadle_status got, treadle_status wanted, const std::string& words) {
    expect_failure(got, wanted, words);
    EXPECT_THAT(treadle_last_error(), ::testing::StartsWith(operation().name + std::string(": ")));
    EXPECT_EQ(output, blank_output());
  }

  Context context;
  Buffer input = input_of(2);
  Buffer output = blank_output();
  Operands operands{input.data(), output.data()};
  AnyArgs args = operation().args(operands);
  treadle_plan plan{.struct_size = sizeof(treadle_plan)};
};
TREADLE_FOR_EACH_OPERATION(CApi);

TEST_P(CApi, RunsWithNoLaunch) { expect_success(run()); }

TEST_P(CApi, RefusesNullArguments) {
  constexpr treadle_status invalid = TREADLE_INVALID_VALUE;
  expect_refusal(operation().run(nullptr, &args, nullptr), invalid, "context is null");
  expect_refusal(operation().run(context.get(), nullptr, nullptr), invalid, "args is null");
  expect_refusal(operation().plan(nullptr, &args, &plan), invalid, "context is null");
  expect_refusal(operation().plan(context.get(), nullptr, &plan), invalid, "args is null");
  expect_refusal(operation().plan(context.get(), &args, nullptr), invalid, "plan is null");
  operation().init(nullptr, operation().struct_size);
  operation().init(&args, operation().struct_size);
  expect_refusal(run(), invalid, "is required");
}

TEST_P(CApi, RefusesAStructSizeThatWasNeverSet) {
  for (const size_t size : {size_t{0}, size_t{4}, operation().struct_size - 1, ~size_t{7}}) {
    args.struct_size = size;
    expect_refusal(run(), TREADLE_INVALID_VALUE, "args.struct_size is " + std::to_string(size));
  }
}

TEST_P(CApi, TakesANewerStructOnlyIfItsNewFieldsAreZero) {
  args.rest.fill(0xFF);
  operation().init(&args, operation().struct_size + 16);
  operation().bind(args, operands);
  expect_success(run());
  args.rest.at(args.struct_size - offsetof(AnyArgs, rest) - 1) = 1;
  expect_refusal(run(), TREADLE_UNSUPPORTED, "needs a newer library");
}

TEST_P(CApi, InitialisesNoMoreThanAnOlderStructHas) {
  args.rest.fill(0xFF);
  operation().init(&args, offsetof(AnyArgs, rest));
  EXPECT_EQ(args.struct_size, offsetof(AnyArgs, rest));
  EXPECT_EQ(std::ranges::count(args.rest, 0xFF), args.rest.size());
}

TEST(CApiOfQuantizedWeights, ChecksTheirStruct) {
  const Context context;
  Operands shapes(nullptr, nullptr);
  treadle_linear_args args;
  treadle_linear_args_init(&args, sizeof args);
  args.x = shapes.in({1, 64});
  args.out = shapes.out({1, 8});
  const treadle_quantized_weight good = *shapes.blocks(8, 64);
  const auto plan_with = [&](const auto& change) {
    treadle_quantized_weight weight = good;
    change(weight);
    treadle_linear_args changed = args;
    changed.quantized_weight = &weight;
    treadle_plan plan{.struct_size = sizeof plan};
    return treadle_linear_plan(context.get(), &changed, &plan);
  };
  constexpr treadle_status invalid = TREADLE_INVALID_VALUE;
  EXPECT_EQ(plan_with([](auto&) {}), TREADLE_OK) << treadle_last_error();
  expect_failure(plan_with([](auto& w) { w.struct_size = 0; }), invalid, "weight.struct_size is 0");
  expect_failure(plan_with([](auto& w) { w.format = 0; }), invalid, "weight has format 0");
  expect_failure(plan_with([](auto& w) { w.type += 256; }), TREADLE_UNSUPPORTED, "GGUF type 264");
  expect_failure(plan_with([](auto& w) { w.format = TREADLE_WEIGHT_EXL3; }), invalid, "codebook 8");
  expect_failure(plan_with([](auto& w) { w.multiplier = 1; }), invalid, "belong to EXL3");
  expect_failure(plan_with([](auto& w) { w.in_features = 32; }), invalid, "holds 64 input");
  expect_failure(plan_with([](auto& w) { w.reserved = 1; }), invalid, "weight.reserved is 1");

  args.weight = shapes.in({8, 64});
  expect_failure(plan_with([](auto&) {}), invalid, "both given");
  args.struct_size = offsetof(treadle_linear_args, quantized_weight);  // an older caller's
  EXPECT_EQ(plan_with([](auto& w) { w.format = 0; }), TREADLE_OK) << treadle_last_error();
}

TEST_P(CApi, PlansFromShapesAlone) {
  Operands shapes(nullptr, nullptr);
  args = operation().args(shapes);
  ASSERT_EQ(operation().plan(context.get(), &args, &plan), TREADLE_OK) << treadle_last_error();
  EXPECT_THAT(context.kernels(operation().name), ::testing::Contains(plan.kernel));
  EXPECT_EQ(plan.workspace_bytes, 0);
  expect_refusal(run(), TREADLE_INVALID_VALUE, "has null data");
}

TEST_P(CApi, GivesAVerdictOnEachKernelThatForcingItConfirms) {
  std::vector<treadle_verdict> verdicts(64);
  plan.verdicts = verdicts.data();
  plan.verdict_capacity = 1;
  ASSERT_EQ(operation().plan(context.get(), &args, &plan), TREADLE_OK);
  EXPECT_EQ(verdicts[1].kernel, nullptr);

  verdicts.resize(plan.verdict_capacity = plan.verdict_count);
  ASSERT_EQ(operation().plan(context.get(), &args, &plan), TREADLE_OK);
  EXPECT_STREQ(plan.kernel,
               std::ranges::find(verdicts, nullptr, &treadle_verdict::refusal)->kernel);
  for (const auto& [kernel, refusal] : verdicts) {
    SCOPED_TRACE(kernel);
    args.kernel = kernel;
    refusal == nullptr ? expect_success(run())
                       : expect_refusal(run(), TREADLE_UNSUPPORTED, refusal);
  }
  args.kernel = "warp_drive";
  expect_refusal(run(), TREADLE_INVALID_VALUE, "no kernel named 'warp_drive'");
}

TEST_P(CApi, FillsNoMoreThanAnOlderPlanHas) {
  plan.struct_size = offsetof(treadle_plan, workspace_bound);
  plan.workspace_bound = plan.verdict_count = 77;
  ASSERT_EQ(operation().plan(context.get(), &args, &plan), TREADLE_OK);
  EXPECT_NE(plan.kernel, nullptr);
  EXPECT_EQ(plan.workspace_bound, 77);
  EXPECT_EQ(plan.verdict_count, 77);
}

TEST_P(CApi, RefusesABadLaunch) {
  alignas(256) std::array<char, 512> workspace{};
  treadle_launch launch{sizeof launch, nullptr, &workspace[128], 256};
  expect_refusal(run(&launch), TREADLE_INVALID_VALUE, "not aligned to 256 bytes");
  launch.workspace = workspace.data();
  expect_success(run(&launch));
  launch.struct_size = 0;
  expect_refusal(run(&launch), TREADLE_INVALID_VALUE, "launch.struct_size is 0");
}

TEST_P(CApi, RefusesTensorsOfAnotherDevice) {
  Operands elsewhere(input.data(), output.data(), cuda(1));
  args = operation().args(elsewhere);
  expect_refusal(run(), TREADLE_INVALID_VALUE, "is on cuda:1, but the call runs on cpu");
}

TEST_P(CApi, RefusesAnOutputThatStraddlesAnInput) {
  Operands straddling(input.data(), &input[2]);
  args = operation().args(straddling);
  expect_refusal(run(), TREADLE_INVALID_VALUE, "overlaps");
  EXPECT_EQ(input, input_of(2));
}

TEST(Defaults, ArePythons) {
  treadle_attention_args attention;
  treadle_attention_args_init(&attention, sizeof attention);
  EXPECT_TRUE(std::isnan(attention.scale));
  EXPECT_EQ(attention.align, TREADLE_ALIGN_BOTTOM_RIGHT);
  treadle_glu_args glu;
  treadle_glu_args_init(&glu, sizeof glu);
  EXPECT_EQ(std::tuple(glu.dim, glu.activation, glu.gate, glu.alpha, glu.limit),
            std::tuple(-1, TREADLE_ACTIVATION_SIGMOID, TREADLE_GATE_SECOND, 1.702, 7));
  treadle_gated_args gated;
  treadle_gated_args_init(&gated, sizeof gated);
  EXPECT_EQ(gated.activation, TREADLE_ACTIVATION_SILU);
  treadle_matmul_args matmul;
  treadle_matmul_args_init(&matmul, sizeof matmul);
  EXPECT_EQ(std::tuple(matmul.alpha, matmul.beta, matmul.activation, matmul.precision),
            std::tuple(1, 0, TREADLE_ACTIVATION_NONE, TREADLE_PRECISION_EXACT));
  treadle_gated_linear_args fused;
  treadle_gated_linear_args_init(&fused, sizeof fused);
  EXPECT_EQ(std::tuple(fused.activation, fused.precision, fused.alpha, fused.limit),
            std::tuple(TREADLE_ACTIVATION_SILU, TREADLE_PRECISION_EXACT, 1.702, 7));
  treadle_rms_norm_args norm;
  treadle_rms_norm_args_init(&norm, sizeof norm);
  EXPECT_EQ(std::tuple(norm.eps, norm.weight_offset), std::tuple(1e-6, 0));
}

TEST(Defaults, StandInForFieldsThatAnOlderCallerLacks) {
  std::array<float, 4> x{1, 1, 1, 1};
  const Tensor tensor(x.data(), float32, {4});
  const treadle_tensor view = tensor.view();
  treadle_hadamard_args args{.x = &view, .out = &view, .block = 3, .scale = 100};
  args.struct_size = offsetof(treadle_hadamard_args, block);
  ASSERT_EQ(treadle_hadamard(Context().get(), &args, nullptr), TREADLE_OK);
  EXPECT_EQ(x, (std::array<float, 4>{2, 0, 0, 0}));
}

TEST(Defaults, GiveAMatmulWithoutAnEpilogueThePlainProduct) {
  const float three = 3;
  float product = 100;
  const Tensor operand(&three, float32, {1, 1});
  const Tensor result(&product, float32, {1, 1});
  const treadle_tensor in = operand.view();
  const treadle_tensor out = result.view();
  treadle_matmul_args args{.a = &in, .b = &in, .out = &out, .alpha = 0, .beta = 1};
  args.struct_size = offsetof(treadle_matmul_args, alpha);
  ASSERT_EQ(treadle_matmul(Context().get(), &args, nullptr), TREADLE_OK);
  EXPECT_EQ(product, 9);
}

TEST(Library, HasTheHeadersVersion) {
  EXPECT_EQ(treadle_version(), std::to_string(TREADLE_VERSION_MAJOR) + "." +
                                   std::to_string(TREADLE_VERSION_MINOR) + "." +
                                   std::to_string(TREADLE_VERSION_PATCH));
}

TEST(Library, RefusesNullAndUnknownArguments) {
  constexpr treadle_status invalid = TREADLE_INVALID_VALUE;
  treadle_context* context = nullptr;
  const treadle_context_options options{sizeof options, -1};
  const char* name = nullptr;
  expect_failure(treadle_context_create(cpu, nullptr, nullptr), invalid, "context is null");
  expect_failure(treadle_context_create({7, 0}, nullptr, &context), invalid, "device of type 7");
  expect_failure(treadle_context_create(cpu, &options, &context), invalid, "threads is -1");
  const treadle_context_options too_many{sizeof too_many, 4097};
  expect_failure(treadle_context_create(cpu, &too_many, &context), invalid, "from 0 to 4096");
  EXPECT_EQ(context, nullptr);
  expect_failure(treadle_context_info(Context().get(), nullptr), invalid, "info is null");
  expect_failure(treadle_check(nullptr, nullptr), invalid, "context is null");
  expect_failure(treadle_kernel_name(nullptr, nullptr, 0, &name), invalid, "is null");
  expect_failure(treadle_kernel_name(nullptr, "conv", 0, &name), invalid, "named 'conv'");
  treadle_context_destroy(nullptr);
}

// With no driver, or in a build without CUDA, this asks for the first GPU.
TEST(Library, ReportsAGpuThatIsNotThereAndCarriesOn) {
  treadle_context* context = nullptr;
  const treadle_device missing = cuda(treadle_device_count(TREADLE_CUDA));
  EXPECT_NE(treadle_context_create(missing, nullptr, &context), TREADLE_OK);
  EXPECT_THAT(treadle_last_error(), ::testing::ContainsRegex("CUDA|cuda"));
  EXPECT_EQ(context, nullptr);
  EXPECT_EQ(treadle_device_count(TREADLE_CPU), 1);
  EXPECT_THAT(Context().info().features, HasSubstr("baseline"));
}

}  // namespace
}  // namespace treadle::testing
