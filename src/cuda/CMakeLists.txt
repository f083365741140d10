treadle_cuda_sources(blas.cpp context.cpp sm90/row_map.cpp)
