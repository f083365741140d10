treadle_sources(plan.cpp)
treadle_cuda_sources(BATCH weights kernel.cu)
