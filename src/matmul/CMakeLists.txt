treadle_sources(api.cpp kernels.cpp problem.cpp cuda/gemm_plan.cpp)
treadle_cuda_sources(cuda/cublaslt.cpp cuda/tiled.cu)
treadle_cpu_sources(cpu/blocks.cpp cpu/few_rows.cpp cpu/packed.cpp)
