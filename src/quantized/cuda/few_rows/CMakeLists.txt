treadle_sources(plan.cpp)
treadle_cuda_sources(kernel.cu)
