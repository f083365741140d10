treadle_sources(api.cpp kernels.cpp problem.cpp cuda/gemm_plan.cpp)
treadle_cuda_sources(cuda/cublaslt.cpp cuda/tiled.cu)
