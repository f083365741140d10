treadle_sources(plan.cpp)
treadle_cuda_sources(BATCH products kernel.cu)
