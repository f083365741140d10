treadle_sources(plan.cpp)
treadle_cuda_sources(BATCH weights expand.cu)
treadle_cuda_sources(BATCH products few_rows.cu)
