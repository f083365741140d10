treadle_cuda_sources(passes.cu)
