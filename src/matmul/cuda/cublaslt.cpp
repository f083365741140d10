// The kernel-table row that hands products to cuBLASLt.
#include "cuda/context.h"
#include "matmul/cuda/gemm_plan.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

const char* refuse(const Problem& problem, const Device& device) {
  if (!device.has_cublaslt) return "needs libcublasLt.so.13 or .12, and neither was found";
  return GemmPlan(problem).refusal;
}

size_t workspace(const Problem& /*problem*/, const Device& device) {
  return device.has_cublaslt ? cuda::Blas::workspace_bytes(device) : 0;
}

void run(const Problem& problem, const Launch& launch) {
  const cuda::Blas& blas = cuda::context_of(launch).blas();
  GemmPlan(problem).for_each_call(
      [&](const cuda::Gemm& gemm, const cuda::GemmData& data, const Problem& part) {
        // Only the loaded library knows what it has no algorithm for.
        if (!blas.multiply(gemm, data, launch)) cuda_tiled.run(part, launch);
      });
}

}  // namespace

constinit const Kernel<Problem> cublaslt{.name = "cublaslt",
                                         .target = Target::cuda,
                                         .refuse = refuse,
                                         .workspace = workspace,
                                         .run = run};

}  // namespace treadle::matmul
