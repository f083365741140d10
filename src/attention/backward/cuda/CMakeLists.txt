treadle_cuda_sources(passes.cu tiled.cu)
