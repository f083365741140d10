treadle_cuda_sources(blas.cpp code_version.cu context.cpp sm90/row_map.cpp)
