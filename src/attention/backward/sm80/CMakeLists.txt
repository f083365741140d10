treadle_cuda_sources(plan.cpp plain.cu general.cu)
