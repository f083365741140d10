// The first GPU, with one stream, on which a step is recorded as a CUDA graph.
#include <cmath>
#include <vector>

#include "check.cuh"
#include "device.h"

namespace decoder {
namespace {

constexpr int threads = 1024;

// A row of blocks for each token, and a thread for each byte.
__global__ void __launch_bounds__(threads)
    embed_kernel(Sequence sequence, const std::byte* __restrict__ table, size_t row_bytes,
                 std::byte* __restrict__ rows) {
  const int position = *sequence.length - gridDim.x + blockIdx.x;
  const size_t byte = blockIdx.y * threads + threadIdx.x;
  if (byte == 0) sequence.positions[blockIdx.x] = position;
  if (byte >= row_bytes) return;
  rows[blockIdx.x * row_bytes + byte] = table[sequence.tokens[position] * row_bytes + byte];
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

class Gpu final : public Device {
 public:
  Gpu() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "find a GPU"); }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() override {
    for (void* memory : allocations_) cudaFree(memory);
    cudaStreamDestroy(stream_);
  }

  treadle_device id() const override { return {TREADLE_CUDA, 0}; }
  void* stream() const override { return stream_; }

  std::byte* allocate(size_t bytes) override {
    check(cudaMalloc(&allocations_.emplace_back(), bytes), "allocate GPU memory");
    return static_cast<std::byte*>(allocations_.back());
  }
  void copy(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy GPU memory");
  }
  void wait() override { check(cudaStreamSynchronize(stream_), "wait for the GPU"); }

  void embed(Sequence sequence, int count, const std::byte* table, size_t row_bytes,
             std::byte* rows) override {
    const dim3 blocks(count, (row_bytes + threads - 1) / threads);
    embed_kernel<<<blocks, threads, 0, stream_>>>(sequence, table, row_bytes, rows);
    check(cudaGetLastError(), "embed tokens");
  }

  void choose(Sequence sequence, const float* logits, int vocabulary) override {
    choose_kernel<<<1, threads, 0, stream_>>>(sequence, logits, vocabulary);
    check(cudaGetLastError(), "choose a token");
  }

  // Treadle's calls neither allocate nor synchronise, so the strictest mode can capture them.
  std::function<void()> record(const std::function<void()>& work) override {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "begin a graph");
    work();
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
  cudaStream_t stream_ = nullptr;
  std::vector<void*> allocations_;
};

}  // namespace

std::unique_ptr<Device> open_gpu() { return std::make_unique<Gpu>(); }

}  // namespace decoder
