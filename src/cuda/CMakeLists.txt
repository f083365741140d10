treadle_cuda_sources(blas.cpp context.cpp)
