treadle_cuda_sources(plan.cpp)
treadle_sm90_sources(d64.cu d128.cu general.cu partial_sums.cu)
