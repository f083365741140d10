// The C entry points that belong to no one operation.
#include <memory>
#include <string_view>

#include "attention/backward/kernels.h"
#include "attention/kernels.h"
#include "attention/probs/kernels.h"
#include "cache/kernels.h"
#include "core/context.h"
#include "core/versioned.h"
#include "cpu/device.h"
#include "cpu/threads.h"
#include "glu/backward/kernels.h"
#include "glu/kernels.h"
#include "hadamard/kernels.h"
#include "matmul/kernels.h"
#include "merge/backward/kernels.h"
#include "merge/kernels.h"
#include "norm/backward/kernels.h"
#include "norm/kernels.h"
#include "quantized/kernels.h"
#include "rope/kernels.h"
#include "treadle/treadle.h"

#ifdef TREADLE_WITH_CUDA
#include "cuda/context.h"
#endif

namespace treadle {
namespace {

constexpr int64_t max_threads = 4096;

// Calls `visit(names, table)` for each kernel table, with the operations that it serves.
template <class Visitor>
void for_each_table(const Visitor& visit) {
  using Names = std::initializer_list<std::string_view>;
  visit(Names{"attention"}, attention::kernels());
  visit(Names{"attention_backward"}, attention::backward::kernels());
  visit(Names{"attention_probs"}, attention::probs::kernels());
  visit(Names{"cache_append"}, cache::kernels());
  visit(Names{"glu", "gated"}, glu::kernels());
  visit(Names{"glu_backward", "gated_backward"}, glu::backward::kernels());
  visit(Names{"hadamard", "hadamard_pair", "hadamard_quantize"}, hadamard::kernels());
  visit(Names{"matmul", "linear"}, matmul::kernels());
  visit(Names{"gated_linear"}, matmul::gated_kernels());
  visit(Names{"quantized_linear", "quantized_gated_linear"}, quantized::kernels());
  visit(Names{"dequantize"}, quantized::dequantize::kernels());
  visit(Names{"merge_attention"}, merge::kernels());
  visit(Names{"merge_attention_backward"}, merge::backward::kernels());
  visit(Names{"rms_norm"}, norm::kernels());
  visit(Names{"rms_norm_backward"}, norm::backward::kernels());
  visit(Names{"rope", "rope_backward"}, rope::kernels());
}

[[maybe_unused]] void prepare_kernels(const Device& device) {
  for_each_table([&](auto /*names*/, auto table) {
    for (const auto* kernel : table) {
      if (kernel->prepare != nullptr && device.refuse(kernel->target) == nullptr) kernel->prepare();
    }
  });
}

std::unique_ptr<treadle_context> create_context(treadle_device device,
                                                const treadle_context_options& options) {
  require(options.threads >= 0 && options.threads <= max_threads, "threads is ", options.threads,
          ", but must be from 0 to ", max_threads);
  if (device.type == TREADLE_CPU) {
    const int threads = static_cast<int>(options.threads);
    return std::make_unique<treadle_context>(cpu::describe_device(threads));
  }
  require(device.type == TREADLE_CUDA, "got ", device, ", but needs TREADLE_CPU or TREADLE_CUDA");
#ifdef TREADLE_WITH_CUDA
  return cuda::Context::create(device.index, prepare_kernels);
#else
  fail(TREADLE_UNSUPPORTED, "cannot use ", device, ": this library was built without CUDA");
#endif
}

const char* kernel_name(const treadle_context* context, std::string_view operation, size_t index) {
  const char* found = nullptr;
  bool is_known = false;
  for_each_table([&](auto names, auto table) {
    if (std::ranges::find(names, operation) == names.end()) return;
    is_known = true;
    size_t position = 0;
    for (const auto* kernel : table) {
      if (context != nullptr && context->device().refuse(kernel->target) != nullptr) continue;
      if (position++ == index) found = kernel->name;
    }
  });
  require(is_known, "there is no operation named '", operation, "'");
  return found;
}

}  // namespace
}  // namespace treadle

using treadle::guarded;
using treadle::require;

const char* treadle_last_error() { return treadle::last_error(); }

const char* treadle_version() { return TREADLE_VERSION_STRING; }

int32_t treadle_device_count(int32_t type) {
#ifdef TREADLE_WITH_CUDA
  if (type == TREADLE_CUDA) return treadle::cuda::device_count();
#endif
  return type == TREADLE_CPU ? 1 : 0;
}

void treadle_context_options_init(treadle_context_options* options, size_t struct_size) {
  treadle::init_struct(options, struct_size, {});
}

treadle_status treadle_context_create(treadle_device device, const treadle_context_options* options,
                                      treadle_context** context) {
  return guarded("context_create", [&] {
    require(context != nullptr, "context is null");
    const auto chosen =
        options != nullptr ? treadle::read_struct(options, "options") : treadle_context_options{};
    *context = treadle::create_context(device, chosen).release();
  });
}

void treadle_context_destroy(treadle_context* context) { delete context; }

treadle_status treadle_context_info(treadle_context* context, treadle_device_info* info) {
  return guarded("context_info", [&] {
    require(context != nullptr, "context is null");
    const treadle::Device& device = context->device();
    treadle_device_info result = treadle::read_struct(info, "info");
    result.name = device.name.c_str();
    result.features = context->features().c_str();
    result.processor_count =
        device.is_gpu() ? device.multiprocessors : treadle::cpu::thread_count(device);
    treadle::write_struct(info, result);
  });
}

treadle_status treadle_check(treadle_context* context, void* stream) {
  return guarded("check", [&] {
    require(context != nullptr, "context is null");
    context->check(stream);
  });
}

treadle_status treadle_kernel_name(treadle_context* context, const char* operation, size_t index,
                                   const char** name) {
  return guarded("kernel_name", [&] {
    require(operation != nullptr && name != nullptr, "operation or name is null");
    *name = treadle::kernel_name(context, operation, index);
  });
}
