#include "cuda/blas.h"

#if __has_include(<cublasLt.h>) && __has_include(<dlfcn.h>)

#include <cublasLt.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "cuda/context.h"

namespace treadle::cuda {
namespace {

// Decoding meets a new shape at every step, so the cache starts again when it is this full.
constexpr size_t max_cached_algorithms = 4096;

// A copy that the host program has loaded comes first, since a second costs hundreds of megabytes.
// It is never closed: other contexts, and graphs that outlive theirs, use its kernels.
void* open_library() {
  constexpr std::array names{"libcublasLt.so.13", "libcublasLt.so.12"};
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  std::vector<std::string> folders{""};               // the loader's own path
  if (const char* home = std::getenv("CUDA_HOME")) {  // NOLINT(concurrency-mt-unsafe)
    folders.push_back(std::string(home) + "/lib64/");
    folders.push_back(std::string(home) + "/lib/");
  }
  folders.emplace_back("/usr/local/cuda/lib64/");
  for (const std::string& folder : folders) {
    for (const char* name : names) {
      if (void* library = dlopen((folder + name).c_str(), RTLD_LAZY)) return library;
    }
  }
  return nullptr;
}

// The functions that we call, under their own names.
struct Api {
  void* library;
  bool is_complete = true;

  template <class Function>
  Function* find(const char* name) {
    void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
    is_complete = is_complete && symbol != nullptr;
    return reinterpret_cast<Function*>(symbol);
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define TREADLE_IMPORT(name) decltype(::name)* name = find<decltype(::name)>(#name)
  TREADLE_IMPORT(cublasLtCreate);
  TREADLE_IMPORT(cublasLtDestroy);
  TREADLE_IMPORT(cublasLtGetStatusString);
  TREADLE_IMPORT(cublasLtMatmul);
  TREADLE_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  TREADLE_IMPORT(cublasLtMatmulDescCreate);
  TREADLE_IMPORT(cublasLtMatmulDescDestroy);
  TREADLE_IMPORT(cublasLtMatmulDescSetAttribute);
  TREADLE_IMPORT(cublasLtMatmulPreferenceCreate);
  TREADLE_IMPORT(cublasLtMatmulPreferenceDestroy);
  TREADLE_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  TREADLE_IMPORT(cublasLtMatrixLayoutCreate);
  TREADLE_IMPORT(cublasLtMatrixLayoutDestroy);
  TREADLE_IMPORT(cublasLtMatrixLayoutSetAttribute);
#undef TREADLE_IMPORT

  void check(cublasStatus_t status, const char* action) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? TREADLE_OUT_OF_MEMORY : TREADLE_DEVICE_ERROR,
         "cuBLASLt could not ", action, ": ", cublasLtGetStatusString(status));
  }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

cudaDataType data_type(DType dtype) {
  if (dtype == DType::float16) return CUDA_R_16F;
  return dtype == DType::bfloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

Owned<cublasLtMatmulDesc_t> describe_operation(const Api& api, const Gemm& gemm, const void* bias) {
  cublasLtMatmulDesc_t created = nullptr;
  const auto compute = gemm.allows_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  api.check(api.cublasLtMatmulDescCreate(&created, compute, CUDA_R_32F), "describe a product");
  Owned<cublasLtMatmulDesc_t> operation(created, api.cublasLtMatmulDescDestroy);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    api.check(api.cublasLtMatmulDescSetAttribute(created, attribute, &value, sizeof value),
              "describe a product");
  };
  if (gemm.left.transposed) set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (gemm.right.transposed) set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
  if (gemm.bias_alignment != 0) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, data_type(gemm.out.dtype));
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  return operation;
}

Owned<cublasLtMatrixLayout_t> describe_layout(const Api& api, const BlasLayout& layout,
                                              int64_t rows, int64_t columns, int32_t batch) {
  if (layout.transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t created = nullptr;
  api.check(api.cublasLtMatrixLayoutCreate(&created, data_type(layout.dtype), rows, columns,
                                           layout.leading),
            "describe a matrix");
  Owned<cublasLtMatrixLayout_t> result(created, api.cublasLtMatrixLayoutDestroy);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    api.check(api.cublasLtMatrixLayoutSetAttribute(created, attribute, &value, sizeof value),
              "describe a batch");
  };
  if (batch > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout.batch_stride);
  }
  return result;
}

Owned<cublasLtMatmulPreference_t> describe_limits(const Api& api, const Gemm& gemm,
                                                  uint64_t workspace_bytes) {
  cublasLtMatmulPreference_t created = nullptr;
  api.check(api.cublasLtMatmulPreferenceCreate(&created), "describe a search");
  Owned<cublasLtMatmulPreference_t> limits(created, api.cublasLtMatmulPreferenceDestroy);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    api.check(api.cublasLtMatmulPreferenceSetAttribute(created, attribute, &value, sizeof value),
              "describe a search");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The other schemes keep a split depth's partial sums in the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // The epilogue reads the bias in vectors as wide as those that it stores.
  const uint32_t out_alignment = gemm.bias_alignment != 0
                                     ? std::min(gemm.out.alignment, gemm.bias_alignment)
                                     : gemm.out.alignment;
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm.left.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.right.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment);
  return limits;
}

// Small host objects. Each call has its own, because the operation holds the bias's address.
struct Descriptors {
  Descriptors(const Api& api, const Gemm& gemm, const void* bias)
      : operation(describe_operation(api, gemm, bias)),
        left(describe_layout(api, gemm.left, gemm.m, gemm.k, gemm.batch)),
        right(describe_layout(api, gemm.right, gemm.k, gemm.n, gemm.batch)),
        out(describe_layout(api, gemm.out, gemm.m, gemm.n, gemm.batch)) {}

  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> left;
  Owned<cublasLtMatrixLayout_t> right;
  Owned<cublasLtMatrixLayout_t> out;
};

class CublasLt final : public Blas {
 public:
  CublasLt(const Api& api, cublasLtHandle_t handle)
      : api_(api), handle_(handle, api.cublasLtDestroy) {}

  bool multiply(const Gemm& gemm, const GemmData& data, const Launch& launch) const override {
    // cuBLASLt calls the driver, which needs a context that a new thread does not have yet.
    check_status(cudaSetDevice(launch.device().id.index), "bind the device to this thread");
    // It also loads each kernel at its first use, which may fall inside a capture.
    const RelaxedCapture relaxed;

    const size_t workspace = workspace_bytes(launch.device());
    const Descriptors described(api_, gemm, data.bias);
    const Algorithm algorithm = cached_algorithm(gemm, described, workspace);
    if (!algorithm) return false;

    const cublasStatus_t status = api_.cublasLtMatmul(
        handle_.get(), described.operation.get(), &data.alpha, data.left, described.left.get(),
        data.right, described.right.get(), &data.beta, data.out, described.out.get(), data.out,
        described.out.get(), &*algorithm, launch.workspace, workspace, stream_of(launch));
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    api_.check(status, "multiply");
    return true;
  }

 private:
  using Algorithm = std::optional<cublasLtMatmulAlgo_t>;

  Algorithm cached_algorithm(const Gemm& gemm, const Descriptors& described,
                             size_t workspace) const {
    const std::scoped_lock lock(mutex_);
    if (const auto known = algorithms_.find(gemm); known != algorithms_.end()) return known->second;
    if (algorithms_.size() == max_cached_algorithms) algorithms_.clear();
    return algorithms_.emplace(gemm, search(gemm, described, workspace)).first->second;
  }

  Algorithm search(const Gemm& gemm, const Descriptors& described, size_t workspace) const {
    const auto limits = describe_limits(api_, gemm, workspace);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = api_.cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), described.operation.get(), described.left.get(), described.right.get(),
        described.out.get(), described.out.get(), limits.get(), 1, &best, &found);
    // It answers with either of these for a combination of types or layouts that it lacks.
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return {};
    api_.check(status, "choose an algorithm");
    if (found == 0 || best.state != CUBLAS_STATUS_SUCCESS) return {};
    return best.algo;
  }

  const Api& api_;
  Owned<cublasLtHandle_t> handle_;
  mutable std::mutex mutex_;
  mutable std::map<Gemm, Algorithm> algorithms_;
};

const Api& loaded_api() {
  static const Api api{open_library()};
  return api;
}

}  // namespace

bool Blas::is_installed() { return loaded_api().is_complete; }

std::unique_ptr<Blas> Blas::create() {
  const Api& api = loaded_api();
  cublasLtHandle_t handle = nullptr;
  api.check(api.cublasLtCreate(&handle), "start");
  return std::make_unique<CublasLt>(api, handle);
}

}  // namespace treadle::cuda

#else  // a toolkit without cuBLAS's headers

bool treadle::cuda::Blas::is_installed() { return false; }

std::unique_ptr<treadle::cuda::Blas> treadle::cuda::Blas::create() { return nullptr; }

#endif
