// The first GPU, on which a step is recorded as a CUDA graph.
#include <cmath>
#include <vector>

#include "check.cuh"
#include "device.h"

namespace decoder {
namespace {

constexpr int threads = 1024;

// A block for each token.
__global__ void __launch_bounds__(threads)
    embed_kernel(Sequence sequence, const std::byte* __restrict__ table, size_t row_bytes,
                 std::byte* __restrict__ rows) {
  const int position = *sequence.length - gridDim.x + blockIdx.x;
  if (threadIdx.x == 0) sequence.positions[blockIdx.x] = position;
  const std::byte* row = table + sequence.tokens[position] * row_bytes;
  for (size_t i = threadIdx.x; i < row_bytes; i += threads) {
    rows[blockIdx.x * row_bytes + i] = row[i];
  }
}

// One block. Its threads agree on the largest logit, and then on the first token that has it.
__global__ void __launch_bounds__(threads)
    choose_kernel(Sequence sequence, const float* logits, int vocabulary) {
  float largest = -INFINITY;
  int token = 0;
#pragma unroll 16
  for (int i = threadIdx.x; i < vocabulary; i += threads) {
    const float logit = logits[i];
    token = logit > largest ? i : token;
    largest = fmaxf(largest, logit);
  }

  __shared__ float maxima[threads];
  __shared__ int first;
  maxima[threadIdx.x] = largest;
  if (threadIdx.x == 0) first = vocabulary;
  __syncthreads();
  for (unsigned half = threads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) {
      maxima[threadIdx.x] = fmaxf(maxima[threadIdx.x], maxima[threadIdx.x + half]);
    }
    __syncthreads();
  }
  if (largest == maxima[0]) atomicMin(&first, token);
  __syncthreads();
  if (threadIdx.x == 0) sequence.tokens[(*sequence.length)++] = first;
}

// A block is one thread, which asks the L2 for a chunk every `pace` cycles. As Treadle's kernels
// do, it lets the next kernel start early, and does not end before the previous one.
constexpr unsigned prefetch_blocks = 128, chunk_bytes = 8192;
__global__ void prefetch_kernel(const std::byte* memory, unsigned chunks, int pace) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  long long due = clock64();
  for (size_t chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(memory + chunk * chunk_bytes),
                 "r"(chunk_bytes));
    for (due += pace; clock64() < due;) continue;
  }
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

class Gpu final : public Device {
 public:
  Gpu() {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "find a GPU");
    check(cudaStreamCreateWithFlags(&aside_, cudaStreamNonBlocking), "create a stream");
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
    cudaFuncAttributes compiled{};
    check(cudaFuncGetAttributes(&compiled, prefetch_kernel), "load a kernel");
    can_prefetch_ = compiled.ptxVersion >= 90;
  }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() override {
    for (void* memory : allocations_) cudaFree(memory);
    cudaEventDestroy(event_);
    cudaStreamDestroy(aside_);
    cudaStreamDestroy(stream_);
  }

  treadle_device id() const override { return {TREADLE_CUDA, 0}; }
  void* stream() const override { return stream_; }

  std::byte* allocate(size_t bytes) override {
    check(cudaMalloc(&allocations_.emplace_back(), bytes), "allocate GPU memory");
    return static_cast<std::byte*>(allocations_.back());
  }
  void clear(void* memory, size_t bytes) override {
    check(cudaMemsetAsync(memory, 0, bytes, stream_), "clear GPU memory");
  }
  void copy(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy GPU memory");
  }
  void wait() override { check(cudaStreamSynchronize(stream_), "wait for the GPU"); }

  void embed(Sequence sequence, int count, const std::byte* table, size_t row_bytes,
             std::byte* rows) override {
    embed_kernel<<<count, threads, 0, stream_>>>(sequence, table, row_bytes, rows);
    check(cudaGetLastError(), "embed tokens");
  }

  void choose(Sequence sequence, const float* logits, int vocabulary) override {
    choose_kernel<<<1, threads, 0, stream_>>>(sequence, logits, vocabulary);
    check(cudaGetLastError(), "choose a token");
  }

  void prefetch(std::span<const std::byte> weights) override {
    launch_prefetch(weights, stream_, 0);
  }

  void prefetch_aside(std::span<const std::byte> weights) override {
    constexpr int pace = 550;  // about memory's own, so that other kernels' reads meet no queue
    make_wait(aside_, stream_);
    launch_prefetch(weights, aside_, pace);
  }

  // Treadle's calls neither allocate nor synchronise, so the strictest mode can capture them.
  std::function<void()> record(const std::function<void()>& work) override {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "begin a graph");
    make_wait(aside_, stream_);
    work();
    make_wait(stream_, aside_);
    check(cudaStreamEndCapture(stream_, &graph), "capture a graph");

    cudaGraphExec_t instance = nullptr;
    const cudaError_t status = cudaGraphInstantiateWithFlags(&instance, graph, 0);
    cudaGraphDestroy(graph);
    check(status, "instantiate a graph");
    const std::shared_ptr<CUgraphExec_st> replay(instance, cudaGraphExecDestroy);
    check(cudaGraphUpload(instance, stream_), "upload a graph");
    return [replay, this] { check(cudaGraphLaunch(replay.get(), stream_), "launch a graph"); };
  }

 private:
  void make_wait(cudaStream_t follower, cudaStream_t leader) {
    check(cudaEventRecord(event_, leader), "record an event");
    check(cudaStreamWaitEvent(follower, event_), "wait for an event");
  }

  void launch_prefetch(std::span<const std::byte> weights, cudaStream_t stream, int pace) {
    if (!can_prefetch_) return;
    cudaLaunchAttribute starts_early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    starts_early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{.gridDim = prefetch_blocks,
                                    .blockDim = 1,
                                    .stream = stream,
                                    .attrs = &starts_early,
                                    .numAttrs = stream == stream_ ? 1U : 0U};
    const auto chunks = static_cast<unsigned>(weights.size() / chunk_bytes);
    check(cudaLaunchKernelEx(&config, prefetch_kernel, weights.data(), chunks, pace), "prefetch");
  }

  cudaStream_t stream_ = nullptr, aside_ = nullptr;
  cudaEvent_t event_ = nullptr;
  bool can_prefetch_ = false;
  std::vector<void*> allocations_;
};

}  // namespace

std::unique_ptr<Device> open_gpu() { return std::make_unique<Gpu>(); }

}  // namespace decoder
