treadle_sources(api.cpp kernels.cpp)
treadle_cuda_sources(cuda/gate.cu)
treadle_cpu_sources(cpu/gate.cpp)
