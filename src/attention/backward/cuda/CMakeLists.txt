treadle_cuda_sources(BATCH backward passes.cu)
treadle_cuda_sources(BATCH tiled tiled.cu)
