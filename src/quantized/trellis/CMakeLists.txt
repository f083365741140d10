treadle_sources(plan.cpp)
treadle_cuda_sources(expand.cu few_rows.cu)
