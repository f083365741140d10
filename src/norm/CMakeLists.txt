treadle_sources(api.cpp kernels.cpp backward/kernels.cpp)
treadle_cuda_sources(BATCH rows cuda/normalise.cu backward/gpu.cu)
treadle_cpu_sources(cpu/normalise.cpp backward/cpu.cpp)
