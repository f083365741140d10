treadle_cuda_sources(plan.cpp)
treadle_sm90_sources(BATCH backward d64.cu d128.cu general.cu)
treadle_sm90_sources(BATCH products partial_sums.cu)
