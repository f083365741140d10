// The C ABI on a GPU, from a program that has the CUDA runtime and no framework.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <memory>
#include <stdexcept>
#include <thread>

#include "operations.h"

namespace treadle::testing {
namespace {

void succeed(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using DeviceMemory = std::unique_ptr<uint16_t, cudaError_t (*)(void*)>;

DeviceMemory upload(const Buffer& values) {
  void* memory = nullptr;
  succeed(cudaMalloc(&memory, 2 * values.size()));
  succeed(cudaMemcpy(memory, values.data(), 2 * values.size(), cudaMemcpyHostToDevice));
  succeed(cudaDeviceSynchronize());
  return {static_cast<uint16_t*>(memory), cudaFree};
}

// One operation's buffers, and a stream that does not wait for the default one.
class GpuCall {
 public:
  GpuCall(const Operation& operation, Context& context) : operation_(operation), context_(context) {
    throw_if_failed(operation.plan(context_.get(), &args_, &plan_));
    workspace_ = upload(Buffer(plan_.workspace_bound / 2 + 1, unwritten));
    succeed(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  GpuCall(const GpuCall&) = delete;
  GpuCall& operator=(const GpuCall&) = delete;
  ~GpuCall() { cudaStreamDestroy(stream_); }

  cudaStream_t stream() const { return stream_; }

  // The kernels that accept the call, each with the workspace that it needs.
  std::vector<treadle_plan> plans() {
    std::vector<treadle_plan> plans;
    for (const char* kernel : context_.kernels(operation_.name)) {
      args_.kernel = kernel;
      treadle_plan plan{.struct_size = sizeof plan};
      if (operation_.plan(context_.get(), &args_, &plan) == TREADLE_OK) plans.push_back(plan);
    }
    return plans;
  }

  treadle_status enqueue(const treadle_plan& plan) {
    args_.kernel = plan.kernel;
    const treadle_launch launch{sizeof launch, stream_, workspace_.get(), plan.workspace_bytes};
    return operation_.run(context_.get(), &args_, &launch);
  }

  // Sets the input to 1 or 2, so late that a kernel on any other stream would miss it.
  void enqueue_late_input(int value) {
    const auto delay = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(10)); };
    succeed(cudaLaunchHostFunc(stream_, delay, nullptr));
    const DeviceMemory& source = value == 1 ? ones_ : twos_;
    succeed(cudaMemcpyAsync(input_.get(), source.get(), 4 * elements, cudaMemcpyDefault, stream_));
  }

  Buffer result() {
    context_.check(stream_);
    Buffer result(elements);
    succeed(cudaMemcpy(result.data(), output_.get(), 2 * elements, cudaMemcpyDeviceToHost));
    std::ranges::replace(result, bfloat16_bits(-0.0F), bfloat16_bits(0.0F));
    return result;
  }

 private:
  const Operation& operation_;
  Context& context_;
  DeviceMemory ones_ = upload(input_of(1));
  DeviceMemory twos_ = upload(input_of(2));
  DeviceMemory input_ = upload(input_of(0));
  DeviceMemory output_ = upload(blank_output());
  DeviceMemory workspace_{nullptr, cudaFree};
  Operands operands_{input_.get(), output_.get(), cuda()};
  AnyArgs args_ = operation_.args(operands_);
  treadle_plan plan_{.struct_size = sizeof(treadle_plan)};
  cudaStream_t stream_ = nullptr;
};

class Gpu : public EachOperation {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "needs a GPU";
    context = std::make_unique<Context>(cuda());
  }

  std::unique_ptr<Context> context;
};
TREADLE_FOR_EACH_OPERATION(Gpu);

// This comes first, so that nothing has run before the capture. The global mode makes any
// allocation or synchronisation an error.
TEST_P(Gpu, IsCapturedInAGraphFromTheFirstCall) {
  GpuCall call(operation(), *context);
  for (const treadle_plan& plan : call.plans()) {
    SCOPED_TRACE(plan.kernel);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    succeed(cudaStreamBeginCapture(call.stream(), cudaStreamCaptureModeGlobal));
    EXPECT_EQ(call.enqueue(plan), TREADLE_OK) << treadle_last_error();
    succeed(cudaStreamEndCapture(call.stream(), &graph));
    succeed(cudaGraphInstantiateWithFlags(&replay, graph, 0));
    for (const int value : {1, 2}) {
      call.enqueue_late_input(value);
      succeed(cudaGraphLaunch(replay, call.stream()));
      EXPECT_EQ(call.result(), operation().expected(static_cast<float>(value)));
    }
    succeed(cudaGraphExecDestroy(replay));
    succeed(cudaGraphDestroy(graph));
  }
}

TEST_P(Gpu, KeepsTheOrderOfANonBlockingStream) {
  GpuCall call(operation(), *context);
  for (const treadle_plan& plan : call.plans()) {
    SCOPED_TRACE(plan.kernel);
    for (const int value : {1, 2}) {
      call.enqueue_late_input(value);
      ASSERT_EQ(call.enqueue(plan), TREADLE_OK) << treadle_last_error();
      EXPECT_EQ(call.result(), operation().expected(static_cast<float>(value)));
    }
  }
}

TEST_P(Gpu, RunsFromAThreadThatHasNotUsedCuda) {
  GpuCall call(operation(), *context);
  for (const treadle_plan& plan : call.plans()) {
    SCOPED_TRACE(plan.kernel);
    for (const int value : {1, 2}) {
      call.enqueue_late_input(value);
      std::thread([&] {
        EXPECT_EQ(call.enqueue(plan), TREADLE_OK) << treadle_last_error();
      }).join();
      EXPECT_EQ(call.result(), operation().expected(static_cast<float>(value)));
    }
  }
}

TEST_P(Gpu, ServesEightStreamsFromOneContext) {
  std::deque<GpuCall> calls;
  for (int stream = 0; stream < 8; ++stream) calls.emplace_back(operation(), *context);
  const std::array expected{operation().expected(1), operation().expected(2)};
  int turn = 0;  // each stream's input changes from kernel to kernel, and differs from the next's
  for (const treadle_plan& plan : calls.front().plans()) {
    ++turn;
    for (int stream = 0; stream < std::ssize(calls); ++stream) {
      calls[stream].enqueue_late_input(1 + (turn + stream) % 2);
    }
    std::deque<std::thread> threads;
    for (GpuCall& call : calls) {
      threads.emplace_back([&] {
        for (int repeat = 0; repeat < 8; ++repeat) {
          EXPECT_EQ(call.enqueue(plan), TREADLE_OK) << treadle_last_error();
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (int stream = 0; stream < std::ssize(calls); ++stream) {
      EXPECT_EQ(calls[stream].result(), expected.at((turn + stream) % 2)) << plan.kernel;
    }
  }
}

TEST_P(Gpu, TakesNoMoreMemoryAsCallsRepeat) {
  GpuCall call(operation(), *context);
  const auto free_bytes_after_calls = [&] {
    for (const treadle_plan& plan : call.plans()) {
      for (int repeat = 0; repeat < 200; ++repeat) EXPECT_EQ(call.enqueue(plan), TREADLE_OK);
      context->check(call.stream());
    }
    size_t free = 0, total = 0;
    succeed(cudaMemGetInfo(&free, &total));
    return free;
  };
  const size_t before = free_bytes_after_calls();
  EXPECT_GE(free_bytes_after_calls(), before);
}

TEST_P(Gpu, RefusesAWorkspaceOneByteShort) {
  GpuCall call(operation(), *context);
  for (treadle_plan plan : call.plans()) {
    if (plan.workspace_bytes-- == 0) continue;
    EXPECT_EQ(call.enqueue(plan), TREADLE_WORKSPACE_TOO_SMALL) << plan.kernel;
  }
  EXPECT_EQ(call.result(), blank_output());
}

}  // namespace
}  // namespace treadle::testing
