treadle_sources(api.cpp kernels.cpp)
treadle_cuda_sources(BATCH rows cuda/append.cu)
treadle_cpu_sources(cpu/append.cpp)
