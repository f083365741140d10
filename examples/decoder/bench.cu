// Decodes on the GPU with random bfloat16 weights, and compares the speed with memory's bandwidth.
#include <cuda_bf16.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>

#include "check.cuh"
#include "model.h"

namespace decoder {
namespace {

constexpr int prompt_tokens = 512;
constexpr int steps = 256;
constexpr int threads = 256;

// Uniform values, from SplitMix64, with the standard deviation of Llama's initial weights.
__global__ void fill_kernel(__nv_bfloat16* values, int64_t count, uint64_t seed, float mean) {
  const int64_t stride = int64_t{gridDim.x} * threads;
  for (int64_t i = blockIdx.x * threads + threadIdx.x; i < count; i += stride) {
    uint64_t bits = seed + i * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    values[i] = __float2bfloat16(mean + 0.0346F * 0x1p-31F * static_cast<int32_t>(bits >> 32));
  }
}

void fill(Device& device, std::byte* to, int64_t count, uint64_t seed, float mean) {
  fill_kernel<<<4096, threads, 0, static_cast<cudaStream_t>(device.stream())>>>(
      reinterpret_cast<__nv_bfloat16*>(to), count, seed, mean);
  check(cudaGetLastError(), "make random weights");
}

// Each block reads its own run of chunks. The store, which seldom happens, keeps the loads alive.
constexpr int chunks_per_thread = 8;
__global__ void read_kernel(uint4* memory) {
  uint4* own = memory + size_t{blockIdx.x} * chunks_per_thread * threads + threadIdx.x;
  unsigned parity = 0;
#pragma unroll
  for (int i = 0; i < chunks_per_thread; ++i) {
    const uint4 chunk = own[i * threads];
    parity ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  if (parity == 0) own->x = 0;
}

// Bytes a second: the best of several reads of far more than the L2 holds.
double read_bandwidth(Device& device) {
  constexpr size_t bytes = size_t{4} << 30;
  constexpr unsigned blocks = bytes / sizeof(uint4) / chunks_per_thread / threads;
  constexpr int trials = 5, reads = 8;
  std::byte* memory = device.allocate(bytes);
  fill(device, memory, bytes / sizeof(__nv_bfloat16), 0, 0);
  device.wait();
  double best = 0;
  for (int trial = 0; trial < trials; ++trial) {
    const auto began = std::chrono::steady_clock::now();
    for (int read = 0; read < reads; ++read) {
      read_kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(device.stream())>>>(
          reinterpret_cast<uint4*>(memory));
    }
    check(cudaGetLastError(), "read GPU memory");
    device.wait();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began;
    best = std::max(best, reads * bytes / elapsed.count());
  }
  return best;
}

// Bytes a second: the bus's width, twice in each cycle of the memory's clock.
double nominal_bandwidth() {
  int kilohertz = 0, bits = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0), "ask for the clock");
  check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, 0), "ask for the bus");
  return 2e3 * kilohertz * bits / 8;
}

// What a step must read: every layer's matrices, the head, and the cache at its mean length.
double bytes_per_token(const Config& config) {
  const int64_t seen = std::min<int64_t>(prompt_tokens + steps / 2, config.window);
  const int64_t attention = 2 * (config.heads + config.kv_heads) * config.head_dim * config.hidden;
  const int64_t mlp = 3 * config.intermediate * config.hidden;
  const int64_t cache = 2 * seen * config.kv_heads * config.head_dim;
  const double layers = static_cast<double>(config.layers) * (attention + mlp + cache);
  return sizeof(__nv_bfloat16) * (layers + config.vocabulary * config.hidden);
}

void bench(const Config& config) {
  const double measured = read_bandwidth(*open_gpu()), nominal = nominal_bandwidth();

  const std::unique_ptr<Device> device = open_gpu();
  const auto read = [&](const std::string& name, const Shape& shape, std::byte* to) {
    const bool is_norm = shape.size() == 1;
    fill(*device, to, is_norm ? shape[0] : shape[0] * shape[1], std::hash<std::string>()(name),
         is_norm ? 1 : 0);
  };
  Model model(*device, config, {treadle::bfloat16, read});
  std::vector<int32_t> prompt(prompt_tokens);
  for (int i = 0; i < prompt_tokens; ++i) prompt[i] = i % config.vocabulary;
  const double seconds = model.generate(prompt, 1 + steps, [](int32_t) { return true; });

  const double bytes = bytes_per_token(config), rate = bytes / seconds;
  std::printf("%s, %d steps after a prompt of %d\n", treadle::Context(device->id()).info().name,
              steps, prompt_tokens);
  std::printf("%.1f tokens/s, each reading %.3f GB: %.0f GB/s\n", 1 / seconds, bytes / 1e9,
              rate / 1e9);
  std::printf("%.3f of a plain read's %.0f GB/s\n", rate / measured, measured / 1e9);
  std::printf("%.3f of the nominal %.0f GB/s\n", rate / nominal, nominal / 1e9);
}

}  // namespace
}  // namespace decoder

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: treadle_decoder_bench CONFIG.json");
  decoder::bench(decoder::read_config(argv[1]));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
