treadle_cuda_sources(plan.cpp)
treadle_sm90_sources(BATCH products gemm.cu)
