treadle_sources(api.cpp kernels.cpp cpu/schedule.cpp)
treadle_cpu_sources(cpu/tiled.cpp)
treadle_cuda_sources(cuda/tiled.cu)
