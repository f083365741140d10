treadle_sources(api.cpp kernels.cpp)
treadle_cuda_sources(cuda/normalise.cu)
treadle_cpu_sources(cpu/normalise.cpp)
