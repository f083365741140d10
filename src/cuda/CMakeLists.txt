treadle_cuda_sources(context.cpp)
