treadle_sources(api.cpp kernels.cpp problem.cpp cuda/gemm_plan.cpp cuda/staged_plan.cpp
  cuda/steps.cpp cuda/two_step.cpp)
treadle_cuda_sources(BATCH rows cuda/cublaslt.cpp cuda/staged.cu)
treadle_cuda_sources(BATCH tiled cuda/tiled.cu)
treadle_cuda_sources(BATCH products cuda/tiled_dense.cu)
treadle_cpu_sources(cpu/blocks.cpp cpu/few_rows.cpp cpu/packed.cpp cpu/tile.cpp)
add_subdirectory(cuda/few_rows)
add_subdirectory(sm90)
add_subdirectory(thin)
