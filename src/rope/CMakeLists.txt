treadle_sources(api.cpp kernels.cpp)
treadle_cuda_sources(BATCH rows cuda/rotate.cu)
treadle_cpu_sources(cpu/rotate.cpp)
