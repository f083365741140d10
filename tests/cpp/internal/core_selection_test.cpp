// Kernel selection, plans and workspace, with a made-up operation on made-up devices.
#include <gmock/gmock.h>

#include <new>

#include "core/operation.h"

namespace treadle {
namespace {

struct ToyArgs {
  size_t struct_size = sizeof(ToyArgs);
  const char* kernel = nullptr;
  int64_t size = 0;
  int* runs = nullptr;
};

struct Toy {
  int64_t size;
  int* runs;
  bool empty() const { return size == 0; }
};

constexpr int64_t exhausting_size = 666;

const char* refuse_odd(const Toy& toy, const Device& /*device*/) {
  return toy.size % 2 != 0 ? "needs an even size" : nullptr;
}

const char* refuse_large(const Toy& toy, const Device& /*device*/) {
  return toy.size > 100 ? "takes at most 100" : nullptr;
}

bool is_not_tenfold(const Toy& toy, const Device& /*device*/) { return toy.size % 10 != 0; }

size_t workspace(const Toy& toy, const Device& /*device*/) { return 8 * toy.size; }

void count_run(const Toy& toy, const Launch& /*launch*/) {
  if (toy.size == exhausting_size) throw std::bad_alloc();
  ++*toy.runs;
}

KernelTable<Toy> toy_kernels() {
  static constexpr std::array<Kernel<Toy>, 6> kernels{{
      {.name = "sm90",
       .target = Target::sm90,
       .refuse = refuse_odd,
       .suits = is_not_tenfold,
       .workspace = workspace},
      {.name = "cuda", .target = Target::cuda, .refuse = refuse_large},
      {.name = "avx512", .target = Target::avx512},
      {.name = "avx2", .target = Target::avx2, .workspace = workspace, .run = count_run},
      {.name = "neon", .target = Target::neon},
      {.name = "baseline", .run = count_run},
  }};
  static constexpr std::array table{kernels.data(), &kernels[1], &kernels[2],
                                    &kernels[3],    &kernels[4], &kernels[5]};
  return table;
}

constexpr Operation<ToyArgs, Toy> toy{.name = "toy",
                                      .validate =
                                          [](const ToyArgs& args, const TensorReader&) {
                                            return Toy{args.size, args.runs};
                                          },
                                      .kernels = toy_kernels};

Device gpu(int compute_capability) {
  return {.id = {TREADLE_CUDA, 0}, .compute_capability = compute_capability};
}

// The kernel's name, or the error.
std::string choice(const Device& device, int64_t size, const char* forced = nullptr) {
  const treadle_context context(device);
  const ToyArgs args{.kernel = forced, .size = size};
  treadle_plan plan{.struct_size = sizeof plan};
  return toy.plan(&context, &args, &plan) == TREADLE_OK ? plan.kernel : last_error();
}

TEST(Selection, TakesTheFirstKernelThatSuitsTheDeviceAndTheProblem) {
  EXPECT_EQ(choice({}, 2), "baseline");
  EXPECT_EQ(choice({.has_neon = true}, 2), "neon");
  EXPECT_EQ(choice({.has_avx2 = true}, 2), "avx2");
  EXPECT_EQ(choice({.has_avx2 = true, .has_avx512 = true}, 2), "avx512");
  EXPECT_EQ(choice(gpu(90), 2), "sm90");
  EXPECT_EQ(choice(gpu(90), 3), "cuda");
  EXPECT_EQ(choice(gpu(80), 2), "cuda");
  EXPECT_EQ(choice(gpu(100), 2), "cuda");
}

TEST(Selection, PassesOverAKernelThatDoesNotSuitUnlessForcedOrAlone) {
  EXPECT_EQ(choice(gpu(90), 10), "cuda");
  EXPECT_EQ(choice(gpu(90), 10, "sm90"), "sm90");
  EXPECT_EQ(choice(gpu(90), 110), "sm90");
}

TEST(Selection, NeverReplacesAForcedKernel) {
  EXPECT_EQ(choice(gpu(90), 2, "cuda"), "cuda");
  EXPECT_EQ(choice(gpu(90), 3, "sm90"), "toy: kernel sm90 needs an even size");
  EXPECT_EQ(choice(gpu(90), 2, "baseline"), "toy: kernel baseline runs on the CPU");
  EXPECT_EQ(choice({}, 2, "avx2"), "toy: kernel avx2 needs AVX2");
  EXPECT_THAT(choice({}, 2, "avx"), testing::EndsWith("sm90, cuda, avx512, avx2, neon, baseline"));
}

TEST(Selection, ExplainsACallThatNoKernelServes) {
  const treadle_context context(gpu(90));
  const ToyArgs args{.size = 101};
  std::array<treadle_verdict, 6> verdicts{};
  treadle_plan plan{.struct_size = sizeof plan, .verdicts = verdicts.data(), .verdict_capacity = 6};
  EXPECT_EQ(toy.plan(&context, &args, &plan), TREADLE_UNSUPPORTED);
  EXPECT_STREQ(last_error(),
               "toy: no kernel on cuda:0 serves this call; sm90 needs an even size; "
               "cuda takes at most 100");
  EXPECT_EQ(plan.verdict_count, 6);
  EXPECT_STREQ(verdicts[1].refusal, "takes at most 100");
}

TEST(Workspace, IsBoundedForKernelsThatASmallerCallWouldGet) {
  const treadle_context context(gpu(90));
  const ToyArgs args{.size = 5};
  treadle_plan plan{.struct_size = sizeof plan};
  ASSERT_EQ(toy.plan(&context, &args, &plan), TREADLE_OK);
  EXPECT_EQ(plan.workspace_bytes, 0);
  EXPECT_EQ(plan.workspace_bound, 40);
}

TEST(Workspace, IsCheckedBeforeAKernelRuns) {
  const treadle_context context({.has_avx2 = true});
  int runs = 0;
  const ToyArgs args{.size = 4, .runs = &runs};
  alignas(workspace_alignment) std::array<char, 32> memory{};
  treadle_launch launch{sizeof launch, nullptr, nullptr, 32};
  EXPECT_EQ(toy.run(&context, &args, nullptr), TREADLE_WORKSPACE_TOO_SMALL);
  EXPECT_EQ(toy.run(&context, &args, &launch), TREADLE_WORKSPACE_TOO_SMALL);
  launch = {sizeof launch, nullptr, memory.data(), 31};
  EXPECT_EQ(toy.run(&context, &args, &launch), TREADLE_WORKSPACE_TOO_SMALL);
  EXPECT_STREQ(last_error(), "toy: the workspace has 31 bytes, but kernel avx2 needs 32");
  EXPECT_EQ(runs, 0);
  launch.workspace_bytes = 32;
  EXPECT_EQ(toy.run(&context, &args, &launch), TREADLE_OK);
  EXPECT_EQ(runs, 1);
}

TEST(Running, SkipsAnEmptyProblemAndLetsNoExceptionOut) {
  const treadle_context context(Device{});
  int runs = 0;
  ToyArgs args{.runs = &runs};
  EXPECT_EQ(toy.run(&context, &args, nullptr), TREADLE_OK);
  EXPECT_EQ(runs, 0);
  args.size = exhausting_size;
  EXPECT_EQ(toy.run(&context, &args, nullptr), TREADLE_OUT_OF_MEMORY);
}

}  // namespace
}  // namespace treadle
