#include "cuda/context.h"

#include <atomic>

#include "core/error.h"

namespace treadle::cuda {
namespace {

constexpr int oldest_compute_capability = 75;

Device describe_device(int index) {
  int count = 0;
  check_status(cudaGetDeviceCount(&count), "find a CUDA device");
  require(index >= 0 && index < count, "there is no cuda:", index, "; found ", count, " devices");
  cudaDeviceProp properties{};
  check_status(cudaGetDeviceProperties(&properties, index), "describe the device");

  Device device;
  device.id = {TREADLE_CUDA, index};
  device.name = properties.name;
  device.compute_capability = 10 * properties.major + properties.minor;
  device.multiprocessors = properties.multiProcessorCount;
  device.l2_bytes = properties.l2CacheSize;
  if (device.compute_capability < oldest_compute_capability) {
    fail(TREADLE_UNSUPPORTED, device.name, " is sm_", device.compute_capability,
         ", but the oldest supported GPU is sm_", oldest_compute_capability);
  }
  device.has_cublaslt = Blas::is_installed();

  // A bare context is enough to make the device current.
  const Context bare(device);
  const DeviceScope scope(bare);
  device.code_version = code_version();
  device.shared_bytes_per_sm = shared_bytes_per_sm();
  return device;
}

}  // namespace

std::unique_ptr<Context> Context::create(int index, void (*prepare_kernels)(const Device&)) {
  const RelaxedCapture relaxed;
  auto context = std::make_unique<Context>(describe_device(index));
  const DeviceScope scope(*context);
  void* flag = nullptr;
  check_status(cudaHostAlloc(&flag, sizeof(Fault), cudaHostAllocMapped | cudaHostAllocPortable),
               "allocate the error flag");
  context->fault_flag_ = new (flag) Fault(Fault::none);
  if (context->device().has_cublaslt) context->blas_ = Blas::create();
  prepare_kernels(context->device());
  return context;
}

Context::Context(Device device) : treadle_context(std::move(device)) {}

Context::~Context() {
  if (fault_flag_ != nullptr) cudaFreeHost(fault_flag_);
}

int Context::enter() const {
  int previous = 0;
  check_status(cudaGetDevice(&previous), "get the current device");
  if (previous != device().id.index) {
    check_status(cudaSetDevice(device().id.index), "switch to the context's device");
  }

  // Encoding a tensor map needs a current CUDA context, which the runtime gives a new thread only
  // when it first needs one itself. This query does, and is allowed during a graph's capture.
  thread_local bool has_context = false;
  if (!has_context) {
    size_t unused = 0;
    check_status(cudaDeviceGetLimit(&unused, cudaLimitStackSize),
                 "attach this thread to the device");
    has_context = true;
  }
  return previous;
}

void Context::leave(int previous) const noexcept {
  if (previous != device().id.index) cudaSetDevice(previous);
}

void Context::check(void* stream) {
  const DeviceScope scope(*this);
  check_status(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "wait for the stream");
  const Fault fault = std::atomic_ref(*fault_flag_).exchange(Fault::none);
  require(fault != Fault::bad_lengths,
          "an attention call got q_lengths, kv_lengths or kv_starts that are negative, or pass "
          "the sequence's last row");
  require(fault != Fault::short_mask,
          "an attention call got a bias, mask or block_mask that is too short for a sequence, or "
          "attention_probs such an out");
  require(fault != Fault::bad_positions,
          "a rope or cache_append call got positions outside the rows of cos");
  require(fault != Fault::bad_pages, "an attention call got a page_table entry outside the cache");
  require(fault != Fault::bad_slots, "a cache_append call got a slot past the end of the cache");
  require(fault == Fault::none,
          "an attention call got cu_seqlens that are negative, decrease, or pass the last row");
}

Fault* fault_flag_of(const Launch& launch) { return context_of(launch).fault_flag(); }

int shared_bytes_per_sm() {
  int device = 0;
  int bytes = 0;
  check_status(cudaGetDevice(&device), "get the current device");
  check_status(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
               "describe the device");
  return bytes;
}

int device_count() noexcept {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

void check_status(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  fail(status == cudaErrorMemoryAllocation ? TREADLE_OUT_OF_MEMORY : TREADLE_DEVICE_ERROR,
       "could not ", action, ": ", cudaGetErrorString(status));
}

}  // namespace treadle::cuda
