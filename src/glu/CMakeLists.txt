treadle_sources(api.cpp kernels.cpp backward/kernels.cpp)
treadle_cuda_sources(BATCH rows cuda/gate.cu backward/gpu.cu)
treadle_cpu_sources(cpu/gate.cpp backward/cpu.cpp)
