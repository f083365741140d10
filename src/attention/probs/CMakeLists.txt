treadle_sources(kernels.cpp)
treadle_cuda_sources(BATCH tiled two_pass.cu)
treadle_cpu_sources(rows.cpp)
