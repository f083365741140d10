treadle_cuda_sources(BATCH backward plan.cpp plain.cu general.cu)
