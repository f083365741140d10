treadle_sources(api.cpp kernels.cpp)
treadle_cuda_sources(cuda/buffered.cu cuda/panels.cu cuda/shuffle.cu)
treadle_sm90_sources(cuda/mma.cu)
treadle_cpu_sources(cpu/transform.cpp)
