treadle_sources(api.cpp kernels.cpp)
treadle_cuda_sources(cuda/blend.cu)
treadle_cpu_sources(cpu/blend.cpp)
