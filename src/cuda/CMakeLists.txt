treadle_cuda_sources(BATCH rows blas.cpp code_version.cu context.cpp sm90/row_map.cpp)
