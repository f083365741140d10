treadle_sources(api.cpp kernels.cpp backward/kernels.cpp)
treadle_cuda_sources(BATCH rows cuda/blend.cu backward/gpu.cu)
treadle_cpu_sources(cpu/blend.cpp backward/cpu.cpp)
