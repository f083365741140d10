treadle_sources(plan.cpp)
treadle_cuda_sources(BATCH streaming kernel.cu one_row.cu)
